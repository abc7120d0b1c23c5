"""Stored files: written atomically, and stamped with a format and its version."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from evaluator.documents.errors import InputError


def cache_folder() -> Path:
    """For what can be made again."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PROCGEN_KIT_CACHE") or user_cache / "procgen-kit")


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole or not at all. A durable one survives a power cut."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def claim_folder(folder: Path, fix: str, *markers: str) -> None:
    """Create `folder`, and refuse one that holds someone else's files. `fix` ends the message.

    A folder that has a file named in `markers` is ours already. The first marker is created.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir()}
        if names and names.isdisjoint(markers):
            raise InputError(f"{folder}: holds other files. {fix}")
        if markers:
            (folder / markers[0]).touch()
        elif not os.access(folder, os.W_OK):
            raise InputError(f"{folder}: cannot be written. {fix}")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. {fix}") from None


@contextmanager
def lock_folder(folder: Path, busy: str) -> Iterator[None]:
    """Hold `folder` against other commands. The kernel frees it however this process ends."""
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{folder}: {busy}. Stop that command first.") from None
        yield


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **content}

    def unstamp(self, stored: Any, path: Path) -> dict[str, Any]:
        """The content of `stored`, which was read from `path`, if it is of this format."""
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise InputError(f"{path}: not a {self.name} file. Check the path.")
        if stored.get("version") not in range(1, self.version + 1):
            raise InputError(
                f"{path}: version {stored.get('version')} of the {self.name} format, and this "
                f"release reads up to {self.version}. Upgrade procgen-kit."
            )
        return {key: value for key, value in stored.items() if key not in ("format", "version")}

    def claims(self, path: Path) -> bool:
        """Whether `path` begins as a file of this format does. It may still be damaged."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return json.dumps(self.name).encode() in file.read(200)

    def write(self, path: Path, content: Mapping[str, Any], durable: bool = True) -> None:
        with atomic_file(path, durable) as file:
            file.write(json.dumps(self.stamp(content), indent=1).encode() + b"\n")

    def read(self, path: Path) -> dict[str, Any]:
        try:
            stored = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None
        except ValueError:
            raise InputError(f"{path}: damaged, or not a {self.name} file.") from None
        return self.unstamp(stored, path)
