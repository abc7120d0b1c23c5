"""Which of a run's checkpoints are played: its last or its best, and how many."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError
from procgen_kit.experiment.experiment import RolloutSettings
from procgen_kit.runs.folder import RunFolder, steps_of
from procgen_kit.runs.metrics import read_metrics


class Ranking:
    """Checkpoints by the mean return of the training episodes that had last ended.

    A mean of fewer than a window of episodes may be luck, so it ranks below any full one.
    """

    def __init__(self, window: int, rows: Iterable[dict[str, Any]]) -> None:
        self._window = window
        self._merits: dict[int, tuple[bool, float]] = {}
        for row in rows:
            self.note(row)

    def note(self, row: dict[str, Any]) -> None:
        if (mean := row["episode_reward_mean"]) is not None:
            self._merits[row["timesteps_total"]] = row["episodes_total"] >= self._window, mean

    def worst_first(self, checkpoints: Iterable[Path]) -> list[Path]:
        """Of equals, the later is the better."""

        def merit(path: Path) -> tuple[bool, float, int]:
            return *self._merits.get(steps_of(path), (False, -math.inf)), steps_of(path)

        return sorted(checkpoints, key=merit)


def chosen(latest: Path, window: int, how: RolloutSettings) -> list[Path]:
    """Of the run whose latest checkpoint that is. The last, or the best, comes first."""
    if how.checkpoint == "last" and how.ensemble == 1:
        return [latest]
    run = RunFolder(latest.parent.parent)
    ordered = run.checkpoints()
    if how.checkpoint == "best":
        if not (run.path / "metrics.jsonl").exists():
            raise InputError(
                f"{run.path}: no metrics.jsonl to tell the best checkpoint by. "
                "Name a checkpoint's file, or add --set rollout.checkpoint=last."
            )
        ranking = Ranking(window, read_metrics(run.path))
        ordered = ranking.worst_first([*ordered, *run.spared_checkpoints()])
    return ordered[::-1][: how.ensemble]
