"""The published PPO baseline's returns, for comparison with a result."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from evaluator.documents.parser import read_yaml
from evaluator.rules.rules import Rules


@functools.cache
def _curves() -> Any:
    return read_yaml(Path(__file__).with_name("published.yaml")).data


def comparable(rules: Rules) -> bool:
    """Return whether the published runs used the same mode and number of levels as `rules`."""
    return rules.distribution_mode == "easy" and rules.training_levels in (0, 200)


def published_return(game: str, track: str, steps: int) -> float | None:
    """Interpolate published PPO's return linearly at `steps`. Returns None outside the data."""
    points = _curves()["steps"]
    if not points[0] <= steps <= points[-1]:
        return None
    return float(np.interp(steps, points, _curves()[track][game]))


def published_curve(game: str, mode: str, levels: int) -> tuple[list[int], list[float]] | None:
    """Return published PPO's (steps, training returns), or None if no published run matches."""
    section = {0: "sample-efficiency", 200: "generalization-training"}.get(levels)
    returns = _curves()[section].get(game) if section and mode == "easy" else None
    return (_curves()["steps"], returns) if returns else None
