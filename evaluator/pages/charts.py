"""Lay out line charts and histograms, which `parts.html` draws as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evaluator.judging.curves import Curve

# The plotting area, within an SVG of 320 × 180.
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 304, 8, 158
_HISTOGRAM_BINS = 20


class Tick(NamedTuple):
    position: float
    label: str


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    label: str


@dataclass
class Chart:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[str] = field(default_factory=list)
    """Each line's points, in SVG's notation."""
    baseline: str = ""
    bars: list[Bar] = field(default_factory=list)


class _Axis:
    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        if math.isclose(low, high, abs_tol=1e-9):
            high = low + max(1.0, abs(low))
        self._low, self._high, self._start, self._end = low, high, start, end

    def position(self, value: float) -> float:
        fraction = (value - self._low) / (self._high - self._low)
        return round(self._start + fraction * (self._end - self._start), 1)

    def ticks(self, least_step: float = 0.0) -> list[Tick]:
        """Return up to six ticks, at multiples of 1, 2 or 5 times a power of ten."""
        rough = max((self._high - self._low) / 5, least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        multiples = range(math.ceil(self._low / step), math.floor(self._high / step + 1e-9) + 1)
        return [Tick(self.position(i * step), _short(i * step)) for i in multiples]


def line_chart(curves: Sequence[Curve], baseline: Curve | None = None) -> Chart | None:
    """Plot `curves` against steps. The `baseline` is cut off where the curves end."""
    if not (curves := [curve for curve in curves if curve]):
        return None
    last_step = max(curve[-1][0] for curve in curves)
    baseline = _until(baseline or [], last_step)
    values = [value for curve in (*curves, baseline) for _, value in curve]
    x = _Axis(0, last_step, _LEFT, _RIGHT)
    y = _Axis(min(0, *values), max(values), _BOTTOM, _TOP)

    def points(curve: Curve) -> str:
        # A line needs two points to be drawn, even as a dot.
        return " ".join(f"{x.position(s)},{y.position(v)}" for s, v in curve[:1] + curve)

    return Chart(x.ticks(1), y.ticks(), list(map(points, curves)), points(baseline))


def histogram(returns: Sequence[float]) -> Chart | None:
    """Plot the number of episodes by return, over at least 0 to 10, which most games span."""
    if not returns:
        return None
    low, high = math.floor(min(0, *returns)), max(10, *returns)
    width = math.ceil((high - low + 1) / _HISTOGRAM_BINS)  # Most games' returns are whole numbers.
    edges = np.arange(low - 0.5, high + width + 0.5, width)
    counts, _ = np.histogram(returns, edges)
    x, y = _Axis(edges[0], edges[-1], _LEFT, _RIGHT), _Axis(0, counts.max(), _BOTTOM, _TOP)
    bar_width = round((_RIGHT - _LEFT) / len(counts) - 1, 1)
    bars = [
        Bar(
            x.position(edge),
            y.position(count),
            bar_width,
            round(_BOTTOM - y.position(count), 1),
            f"{count:,} episodes with returns from {edge:g} to {edge + width:g}",
        )
        for edge, count in zip(edges.tolist(), counts.tolist(), strict=False)
        if count
    ]
    return Chart(x.ticks(), y.ticks(1), bars=bars)


def _until(curve: Curve, last_step: int) -> Curve:
    if not curve or last_step < curve[0][0]:
        return []
    end = min(last_step, curve[-1][0])
    steps, values = zip(*curve, strict=True)
    value = float(np.interp(end, steps, values))
    return [*(point for point in curve if point[0] < end), (end, value)]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return _short(value / size) + suffix
    return f"{value:.4g}".replace("-", "−")
