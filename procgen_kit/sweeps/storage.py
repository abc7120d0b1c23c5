"""Where a sweep's runs are kept: a folder that every node sees, or a prefix in S3."""

import re
import shutil
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.storage import atomic_file

S3_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?")


class Storage(Protocol):
    """A key is a relative path, to a folder."""

    def working_in(self, key: str) -> AbstractContextManager[Path]:
        """A folder on this machine, whose files are those at `key` before and after."""

    def fetch(self, key: str, folder: Path) -> None: ...

    def store(self, folder: Path, key: str) -> None: ...

    def remove(self, key: str) -> None: ...


def storage_at(place: str) -> Storage:
    return S3(place) if place.startswith("s3:") else Shared(Path(place))


class Shared:
    def __init__(self, root: Path) -> None:
        self._root = root

    def working_in(self, key: str) -> AbstractContextManager[Path]:
        (self._root / key).mkdir(parents=True, exist_ok=True)
        return nullcontext(self._root / key)

    def fetch(self, key: str, folder: Path) -> None:
        shutil.copytree(self._root / key, folder, dirs_exist_ok=True)

    def store(self, folder: Path, key: str) -> None:
        self.remove(key)
        shutil.copytree(folder, self._root / key)

    def remove(self, key: str) -> None:
        shutil.rmtree(self._root / key, ignore_errors=True)


@contextmanager
def aws_errors(doing: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise Failure(
            f"AWS failed while {doing}: {error}\nCheck the name, the region and your credentials."
        ) from None


class S3:
    SYNC_SECONDS = 60  # What a machine that is lost without warning loses, at most.

    def __init__(self, url: str) -> None:
        import boto3

        if not (found := S3_URL.fullmatch(url)):
            raise InputError(f"{url}: not a place in S3. Write s3://bucket/prefix.")
        self._url, self._bucket, self._prefix = url, found[1], (found[2] or "").strip("/")
        self._client: Any = boto3.client("s3")
        self._same: dict[str, tuple[int, int]] = {}  # The size and time of each file as last sent.

    def check(self) -> None:
        """So that a wrong bucket is found at once, and not by every run."""
        with aws_errors(f"looking for {self._url}"):
            self._client.head_bucket(Bucket=self._bucket)

    @contextmanager
    def working_in(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, key)).mkdir(parents=True)
            self.fetch(key, folder)
            finished = threading.Event()

            def keep_storing() -> None:
                while not finished.wait(self.SYNC_SECONDS):
                    try:
                        self.store(folder, key)
                    except Failure:  # Training is worth more than one copy. The last must succeed.
                        traceback.print_exc()

            (thread := threading.Thread(target=keep_storing, daemon=True)).start()
            try:
                yield folder
            finally:
                finished.set()
                thread.join()
                self.store(folder, key)

    def fetch(self, key: str, folder: Path, wanted: Callable[[str], bool] = bool) -> None:
        with aws_errors(f"reading {self._url}"):
            for name in filter(wanted, self._names(key)):
                if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(self._client.exceptions.NoSuchKey):  # A checkpoint since dropped.
                    body = self._client.get_object(Bucket=self._bucket, Key=self._key(key, name))
                    with atomic_file(path, durable=False) as file:
                        shutil.copyfileobj(body["Body"], file)
                    self._same[self._key(key, name)] = _stamp(path)

    def store(self, folder: Path, key: str) -> None:
        """Checkpoints go last, so that the metrics there always reach as far as they do."""
        files = [p for p in folder.rglob("*") if p.is_file() and not p.name.startswith(".")]
        names = {str(path.relative_to(folder)): path for path in files}
        whole = True
        with aws_errors(f"writing to {self._url}"):
            for name in sorted(names, key=lambda each: each.startswith("checkpoints/")):
                try:
                    self._send(names[name], self._key(key, name))
                except FileNotFoundError:  # A newer checkpoint has replaced it. Keep the old ones.
                    whole = False
            for name in set(self._names(key)) - set(names) if whole else ():
                self._delete(self._key(key, name))

    def remove(self, key: str) -> None:
        with aws_errors(f"writing to {self._url}"):
            for name in self._names(key):
                self._delete(self._key(key, name))

    def _send(self, path: Path, key: str) -> None:
        if self._same.get(key) != (stamp := _stamp(path)):
            self._client.put_object(Bucket=self._bucket, Key=key, Body=path.read_bytes())
            self._same[key] = stamp

    def _delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._bucket, Key=key)
        self._same.pop(key, None)

    def _key(self, *parts: str) -> str:
        return "/".join(filter(None, (self._prefix, *parts)))

    def _names(self, key: str) -> list[str]:
        prefix = f"{self._key(key)}/"
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix
        )
        return [
            each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", ())
        ]


def _stamp(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_size, stat.st_mtime_ns
