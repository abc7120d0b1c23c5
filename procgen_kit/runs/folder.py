"""A run's folder: `<outputs>/<experiment>/<game>-<time>/`. docs/formats.md describes its files."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.storage import Format, lock_folder

RUN = Format("procgen-kit run", 1)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, parent: Path, game: str) -> "RunFolder":
        """A new, empty folder: never one that is already there."""
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for path in dated_names(parent, game):
                try:
                    path.mkdir()
                    return cls(path)
                except FileExistsError:
                    continue
        except OSError as error:
            raise InputError(
                f"{parent}: {error.strerror}. Choose another with --local-dir or OUTPUTS_DIR."
            ) from None
        raise AssertionError("the names never run out")

    @classmethod
    def newest_first(cls, parent: Path) -> list["RunFolder"]:
        """The runs in `parent`, by when they were last started or resumed."""
        runs = [cls(record.parent) for record in parent.glob("*/run.json")]
        return sorted(runs, key=lambda run: run.record()["started"], reverse=True)

    def record(self) -> dict[str, Any]:
        return RUN.read(self.path / "run.json")

    def write_record(self, record: dict[str, Any]) -> None:
        RUN.write(self.path / "run.json", record)

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step-{steps:09}.npz"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.path / "checkpoints").glob("step-*[0-9].npz"), key=steps_of)

    def spared_checkpoints(self) -> list[Path]:
        """Those that are kept beyond `keep_checkpoints_num`, for being the best."""
        return sorted((self.path / "checkpoints").glob("best-*[0-9].npz"), key=steps_of)

    @property
    def output_log(self) -> Path:
        return self.path / "output.log"

    @property
    def errors_log(self) -> Path:
        return self.path / "errors.log"

    @property
    def stop_request(self) -> Path:
        """While this file exists, training saves and stops."""
        return self.path / "stop"

    def locked(self) -> AbstractContextManager[None]:
        return lock_folder(self.path, "still training")


def steps_of(checkpoint: Path) -> int:
    return int(re.findall(r"\d+", checkpoint.stem)[-1])


def dated_names(parent: Path, stem: str, suffix: str = "") -> Iterator[Path]:
    """`stem-<time>`, and then that with `-2`, `-3` and so on."""
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        yield parent / f"{name}{f'-{attempt}' if attempt > 1 else ''}{suffix}"


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a file; otherwise the latest checkpoint of the runs that it holds."""
    if path.is_file():
        return path
    own = RunFolder(path.parent if path.name == "checkpoints" else path)
    for run in [own, *RunFolder.newest_first(path)]:
        if checkpoints := run.checkpoints():
            return checkpoints[-1]
    raise InputError(
        f"{path}: no checkpoint here. Train first (./run.sh --train), "
        "or name a checkpoint file or a run's folder."
    )
