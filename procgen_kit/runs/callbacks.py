"""Hooks that add a user's own numbers to a run's metrics."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, SupportsFloat

from evaluator.games.interface import Episode

__all__ = ["Callbacks", "CustomMetrics", "Episode", "Numbers"]

Numbers = Mapping[str, SupportsFloat] | None


class Callbacks:
    """Override any hook and return a dict of numbers. Each key's mean over a batch is logged."""

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm

    def on_episode_end(self, episode: Episode) -> Numbers:
        """Called for each finished episode: it has `raw_return`, `steps` and its env's `slot`."""
        return None

    def on_batch(self, batch: Mapping[str, Any]) -> Numbers:
        """Called with each new `SampleBatch`, before it is learnt from or stored for replay."""
        return None

    def on_result(self, result: Mapping[str, Any]) -> Numbers:
        """Called with each row of metrics, just before it is written to `metrics.jsonl`."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """The state to save in a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""


class CustomMetrics:
    """Collects the numbers that the hooks return during one batch."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, numbers: Numbers) -> None:
        for name, value in (numbers or {}).items():
            self._values[str(name)].append(float(value))

    def means(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self._values.items()}
