"""Published PPO's and PPG's returns, for comparison with a result."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evaluator.documents.parser import read_yaml
from evaluator.rules.rules import Rules

# For each mode and number of training levels, the section of published.yaml with each curve.
_SECTIONS = {
    ("easy", 0): {("PPO", "train"): "sample-efficiency"},
    ("easy", 200): {("PPO", "train"): "generalization-training", ("PPO", "test"): "generalization"},
    ("hard", 0): {("PPO", "train"): "hard-ppo", ("PPG", "train"): "hard-ppg"},
}


class PublishedCurve(NamedTuple):
    algorithm: str
    split: str
    """`train` for returns on the training levels, and `test` for returns on all levels."""
    steps: list[int]
    returns: list[float]

    def at(self, steps: float) -> float | None:
        """Interpolate the return linearly at `steps`. Returns None outside the data."""
        if not self.steps[0] <= steps <= self.steps[-1]:
            return None
        return float(np.interp(steps, self.steps, self.returns))


@functools.cache
def _curves() -> Any:
    return read_yaml(Path(__file__).with_name("published.yaml")).data


def comparable(rules: Rules) -> bool:
    """Return whether the published runs used the same mode and number of levels as `rules`."""
    return rules.distribution_mode == "easy" and rules.training_levels in (0, 200)


def published_label(track: str) -> str:
    """Say what `published_return` measures, which is never a judged rollout."""
    return "test score in training" if track == "generalization" else "training score"


def published_return(game: str, track: str, steps: int) -> float | None:
    """Interpolate published PPO's return linearly at `steps`. Returns None outside the data."""
    points = _curves()["steps"]
    if not points[0] <= steps <= points[-1]:
        return None
    return float(np.interp(steps, points, _curves()[track][game]))


def published_curves(game: str, mode: str, levels: int) -> list[PublishedCurve]:
    """Return the curves of the published runs with this mode and number of training levels."""
    data = _curves()
    steps = data["steps" if mode == "easy" else "hard-steps"]
    return [
        PublishedCurve(algorithm, split, steps, data[section][game])
        for (algorithm, split), section in _SECTIONS.get((mode, levels), {}).items()
        if game in data[section]
    ]


def published_curve(game: str, mode: str, levels: int) -> tuple[list[int], list[float]] | None:
    """Return published PPO's (steps, training returns), or None if no published run matches."""
    for curve in published_curves(game, mode, levels):
        if (curve.algorithm, curve.split) == ("PPO", "train"):
            return curve.steps, curve.returns
    return None
