"""Storage for a sweep's runs: a folder that all nodes share, or a prefix in S3."""

import os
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
from procgen_kit.runs.folder import REPLAY_FOLDER

S3_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?")


class Storage(Protocol):
    """Stores folders. Each `key` is a folder's path relative to the root of the storage."""

    def working_in(self, key: str) -> AbstractContextManager[Path]:
        """Provide a local folder with the files at `key`, and store any changes made to it."""

    def fetch(self, key: str, folder: Path) -> None: ...

    def store(self, folder: Path, key: str) -> None: ...

    def remove(self, key: str) -> None: ...


def storage_at(location: str) -> Storage:
    return S3(location) if location.startswith("s3:") else SharedFolder(Path(location))


class SharedFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def working_in(self, key: str) -> AbstractContextManager[Path]:
        (self._root / key).mkdir(parents=True, exist_ok=True)
        return nullcontext(self._root / key)

    def fetch(self, key: str, folder: Path) -> None:
        shutil.copytree(self._root / key, folder, copy_function=_copy, dirs_exist_ok=True)

    def store(self, folder: Path, key: str) -> None:
        self.remove(key)
        shutil.copytree(folder, self._root / key, copy_function=_copy)

    def remove(self, key: str) -> None:
        shutil.rmtree(self._root / key, ignore_errors=True)


def _copy(source: str, target: str) -> None:
    """Replay data is large and never changes, so link it where the file system can."""
    if Path(source).parent.name == REPLAY_FOLDER:
        with suppress(OSError):
            return os.link(source, target)
    shutil.copy2(source, target)
    return None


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
    SYNC_SECONDS = 60  # The upload interval, which bounds the work lost if a machine dies.

    def __init__(self, url: str) -> None:
        import boto3

        if not (found := S3_URL.fullmatch(url)):
            raise InputError(f"{url}: not an S3 URL. Write s3://bucket/prefix.")
        self._url, self._bucket, self._prefix = url, found[1], (found[2] or "").strip("/")
        self._client: Any = boto3.client("s3")
        self._synced: dict[str, tuple[int, int]] = {}  # Each file's size and mtime at last sync.

    def check(self) -> None:
        """Check that the bucket is reachable, so that a wrong name fails before any run starts."""
        with aws_errors(f"looking for {self._url}"):
            self._client.head_bucket(Bucket=self._bucket)

    @contextmanager
    def working_in(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, key)).mkdir(parents=True)
            self.fetch(key, folder)
            finished = threading.Event()

            def upload_periodically() -> None:
                while not finished.wait(self.SYNC_SECONDS):
                    try:
                        self.store(folder, key)
                    except Failure:  # Keep training. Only the final upload has to succeed.
                        traceback.print_exc()

            (thread := threading.Thread(target=upload_periodically, daemon=True)).start()
            try:
                yield folder
            finally:
                finished.set()
                thread.join()
                self.store(folder, key)

    def fetch(self, key: str, folder: Path, wanted: Callable[[str], bool] = bool) -> None:
        with aws_errors(f"reading {self._url}"):
            for name in filter(wanted, self._list_files(key)):
                if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(self._client.exceptions.NoSuchKey):  # A checkpoint just deleted.
                    body = self._client.get_object(Bucket=self._bucket, Key=self._key(key, name))
                    with atomic_file(path, durable=False) as file:
                        shutil.copyfileobj(body["Body"], file)
                    self._synced[self._key(key, name)] = _size_and_mtime(path)

    def store(self, folder: Path, key: str) -> None:
        """Mirror `folder` to `key`. Checkpoints upload last, so the metrics never lag them."""
        files = [p for p in folder.rglob("*") if p.is_file() and not p.name.startswith(".")]
        names = {str(path.relative_to(folder)): path for path in files}
        complete = True
        with aws_errors(f"writing to {self._url}"):
            for name in sorted(names, key=lambda each: each.startswith("checkpoints/")):
                try:
                    self._upload_if_changed(names[name], self._key(key, name))
                except FileNotFoundError:  # A newer checkpoint replaced it. Delete nothing in S3.
                    complete = False
            for name in set(self._list_files(key)) - set(names) if complete else ():
                self._delete(self._key(key, name))

    def remove(self, key: str) -> None:
        with aws_errors(f"writing to {self._url}"):
            for name in self._list_files(key):
                self._delete(self._key(key, name))

    def _upload_if_changed(self, path: Path, key: str) -> None:
        if self._synced.get(key) != (stamp := _size_and_mtime(path)):
            self._client.put_object(Bucket=self._bucket, Key=key, Body=path.read_bytes())
            self._synced[key] = stamp

    def _delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._bucket, Key=key)
        self._synced.pop(key, None)

    def _key(self, *parts: str) -> str:
        return "/".join(filter(None, (self._prefix, *parts)))

    def _list_files(self, key: str) -> list[str]:
        prefix = f"{self._key(key)}/"
        paginator = self._client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self._bucket, Prefix=prefix)
        objects = (each for page in pages for each in page.get("Contents", ()))
        return [each["Key"].removeprefix(prefix) for each in objects]


def _size_and_mtime(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_size, stat.st_mtime_ns
