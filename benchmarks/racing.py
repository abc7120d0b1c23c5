"""Time whole programs against each other on a machine whose speed drifts.

They take turns of a few seconds, each suspended while another runs, so that all meet the same
drift. A contender's clock runs only in its own turns.
"""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import Progress

_PROGRESS = "out/games/*/outputs/*/*/progress.json"  # As in an evaluation's folder.


class Mark(NamedTuple):
    time: float
    steps: float


class Memory(NamedTuple):
    """Of all of a contender's processes, in GB."""

    time: float
    total: float
    """PSS, in which a page that several processes share is split among them."""
    anonymous: float
    """The part that no file backs, and that other programs therefore cannot change."""


class Contender:
    """A program that writes its marks as `marks.py` does, to `folder/marks`."""

    def __init__(
        self, name: str, command: Sequence[object], folder: Path, variables: Mapping[str, str]
    ) -> None:
        """Returns at its first step, with it suspended."""
        self.name, self.folder, self.launched = name, folder, time.time()
        self.memory: list[Memory] = []
        """After each turn."""
        self._turns: list[tuple[float, float]] = []
        folder.mkdir()
        with (folder / "log").open("w") as log:
            self._root = psutil.Popen(
                list(map(str, command)),
                env=os.environ | dict(variables),
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._processes: list[psutil.Process] = [self._root]
        try:
            while not self._has_begun():
                self._check()
                time.sleep(0.1)
        except BaseException:
            self.close()
            raise
        self._suspend(self.launched)

    def marks(self) -> list[Mark]:
        path = self.folder / "marks"
        lines = path.read_text().splitlines() if path.exists() else []
        return [Mark(*map(float, line.split())) for line in lines]

    def take_turn(self, seconds: float) -> None:
        began = time.time()
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(seconds)
        self._check()
        self._suspend(began)

    def clock(self, moment: float) -> float:
        """For how long it had run by then."""
        return sum(min(end, moment) - start for start, end in self._turns if start < moment)

    def speed(self, first: Mark, last: Mark) -> float:
        return (last.steps - first.steps) / (self.clock(last.time) - self.clock(first.time))

    @property
    def start_up(self) -> float:
        return self.marks()[0].time - self.launched

    def close(self) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._root.wait()

    def _has_begun(self) -> bool:
        return bool(self.marks())

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._processes = [self._root, *self._root.children(recursive=True)]
        return self._processes

    def _suspend(self, began: float) -> None:
        processes, total, anonymous = self._family(), 0, 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self._turns.append((began, time.time()))
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                info = process.memory_full_info()
                total, anonymous = total + info.pss, anonymous + info.rss - info.shared
        self.memory.append(Memory(time.time(), total / 1e9, anonymous / 1e9))

    def _check(self) -> None:
        if self._root.poll() is not None:
            sys.exit(f"{self.name} ended early:\n{(self.folder / 'log').read_text()[-3000:]}")


class KitContender(Contender):
    """The kit's real command, which keeps its run in `folder/out`."""

    @property
    def run(self) -> RunFolder:
        return RunFolder(next(self.folder.glob(_PROGRESS)).parent)

    def marks(self) -> list[Mark]:
        """A batch runs from the last one's row to its own, so checkpoints and logs are charged."""
        rows, zero = read_metrics(self.run.path), self.run.record()["started"]
        first = [Mark(zero + row["time_total_s"] - row["time_this_iter_s"], 0) for row in rows[:1]]
        return first + [Mark(zero + row["time_total_s"], row["timesteps_total"]) for row in rows]

    @property
    def start_up(self) -> float:
        """From the training command's start: the evaluator's own preparations are left out."""
        return self.marks()[0].time - self.run.record()["started"]

    def _has_begun(self) -> bool:
        return any(self.folder.glob(_PROGRESS)) and Progress.read(self.run).steps > 0


def race(turns: Mapping[Contender, float], batches: int) -> dict[Contender, list[Mark]]:
    """Give each its seconds in turn, until all have done `batches`. Returns their marks meanwhile.

    Each first finishes the batch that it is in, so a program's warming up is never timed.
    """
    first = {}
    for contender in turns:
        first[contender] = max(1, len(contender.marks()))
        while len(contender.marks()) <= first[contender]:
            contender.take_turn(0.5)
    while any(len(each.marks()) <= start + batches for each, start in first.items()):
        for contender, seconds in turns.items():
            contender.take_turn(seconds)
    return {each: each.marks()[start:] for each, start in first.items()}
