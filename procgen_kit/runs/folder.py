"""A run's folder: `<outputs>/<experiment>/<game>-<time>/`. docs/formats.md describes its files."""

import difflib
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
from procgen_kit.runs.metrics import read_metrics

RUN = Format("procgen-kit run", 2)
_PRETRAINED = Path("pretrained")
RUN_LINK_VARIABLE = "PROCGEN_KIT_RUN_LINK"
"""If set, `train` makes this path a link to its run's folder, for `procgen_kit.train` to read."""
NOTES_FILE, REPLAY_FOLDER = "notes.jsonl", "replay"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, parent: Path, game: str) -> "RunFolder":
        """Create a new, empty folder. An existing folder is never reused."""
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
        raise AssertionError("dated_names is endless")

    @classmethod
    def newest_first(cls, parent: Path) -> list["RunFolder"]:
        """The runs in `parent`, the most recently started or resumed first."""
        runs = [cls(record.parent) for record in parent.glob("*/run.json")]
        return sorted(runs, key=lambda run: run.record()["started"], reverse=True)

    def record(self) -> dict[str, Any]:
        return RUN.read(self.path / "run.json")

    def write_record(self, record: dict[str, Any]) -> None:
        RUN.write(self.path / "run.json", record)

    def restored_from(self) -> str | None:
        """Return another run's checkpoint that this run continued, with `--restore`."""
        record = self.record()
        if "restored_from" in record:
            return record["restored_from"]
        # Version 1 of the record names only the checkpoint of the latest start.
        if (checkpoint := record["started_from"]) and Path(checkpoint).is_absolute():
            if Path(checkpoint).parents[1].name != self.path.name:
                return checkpoint
            if any(row["training_iteration"] > 1 for row in read_metrics(self.path)[:1]):
                return "another run"
        return None

    def checkpoint_path(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"step-{steps:09}.npz"

    def checkpoints(self) -> list[Path]:
        """The run's regular checkpoints, oldest first."""
        return sorted((self.path / "checkpoints").glob("step-*[0-9].npz"), key=steps_of)

    def best_checkpoints(self) -> list[Path]:
        """Older checkpoints that were kept, despite `keep_checkpoints_num`, as the best ones."""
        return sorted((self.path / "checkpoints").glob("best-*[0-9].npz"), key=steps_of)

    @property
    def replay_folder(self) -> Path:
        return self.path / REPLAY_FOLDER

    @property
    def notes_file(self) -> Path:
        return self.path / NOTES_FILE

    @property
    def output_log(self) -> Path:
        return self.path / "output.log"

    @property
    def errors_log(self) -> Path:
        return self.path / "errors.log"

    @property
    def stop_request(self) -> Path:
        """Creating this file makes training save a checkpoint and stop."""
        return self.path / "stop"

    def locked(self) -> AbstractContextManager[None]:
        return lock_folder(self.path, "still training")


def steps_of(checkpoint: Path) -> int:
    return int(re.findall(r"\d+", checkpoint.stem)[-1])


def dated_names(parent: Path, stem: str, suffix: str = "") -> Iterator[Path]:
    """Candidate paths: `stem-<time>`, then `stem-<time>-2`, `stem-<time>-3` and so on."""
    name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    yield parent / f"{name}{suffix}"
    yield from (parent / f"{name}-{attempt}{suffix}" for attempt in itertools.count(2))


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a file, and otherwise the latest checkpoint of the runs in that folder."""
    if path.is_file():
        return path
    own = RunFolder(path.parent if path.name == "checkpoints" else path)
    for run in [own, *RunFolder.newest_first(path)]:
        if checkpoints := run.checkpoints():
            return checkpoints[-1]
    if (path / "sweep.json").exists():
        raise InputError(
            f"{path}: this is a sweep. Name one run in it: runs/<trial>/<game>-<seed>."
        )
    if files := sorted(path.glob("*.npz")):
        raise InputError(f"{path}: this is a folder of checkpoints. Name one, such as {files[0]}.")
    nearby = {p.stem: p for folder in (_PRETRAINED, path.parent) for p in folder.glob("*.npz")}
    if similar := difflib.get_close_matches(path.stem.lower(), nearby, n=1):
        raise InputError(f"{path}: no checkpoint here. Did you mean {nearby[similar[0]]}?")
    raise InputError(
        f"{path}: no checkpoint here. Train first (./run.sh --train), "
        "or name a checkpoint file or a run's folder."
    )
