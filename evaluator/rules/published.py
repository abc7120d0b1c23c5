"""What the published PPO baseline earned, to set beside a result."""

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
    """Whether the published runs played the mode and the levels that `rules` give."""
    return rules.distribution_mode == "easy" and rules.training_levels in (0, 200)


def published_return(game: str, track: str, steps: int) -> float | None:
    """On the straight line between the published points; None outside them."""
    points = _curves()["steps"]
    if not points[0] <= steps <= points[-1]:
        return None
    return float(np.interp(steps, points, _curves()[track][game]))


def published_curve(game: str, mode: str, levels: int) -> tuple[list[int], list[float]] | None:
    """Steps and training returns, if the published runs trained on that mode and those levels."""
    part = {0: "sample-efficiency", 200: "generalization-training"}.get(levels)
    returns = _curves()[part].get(game) if part and mode == "easy" else None
    return (_curves()["steps"], returns) if returns else None
