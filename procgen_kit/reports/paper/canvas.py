"""A Matplotlib figure with a title, and a legend that explains all that was drawn on it."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from procgen_kit.reports.paper.sections import Section
from procgen_kit.results.methods import Band

# The Okabe-Ito palette for colour-blind readers, with brown in place of its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Dollar signs in a method's name are text, not maths.
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default Type 3 fonts.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
NEUTRAL = "0.2"  # The colour of a legend's entry that applies to every method.
_CHARACTERS_PER_INCH = 13
_LINE_INCHES = 0.19
_MAX_NAME_LENGTH = 48


class Canvas:
    def __init__(
        self, section: Section, title: str, width: float, height: float, **shows: bool
    ) -> None:
        """`height` leaves out the title and legend. `shows` has the flags of `Section.label`."""
        self.figure = Figure((width, height), layout="constrained")
        self.methods = list(zip(section.methods, COLOURS, strict=False))
        self.title = f"{title}: {section.setting}"
        self.labels = [
            section.label(each, shown_name=_shorten(each.name), **shows) for each in section.methods
        ]
        self._lines: dict[str, Artist] = {}
        self._shadings: dict[str, Artist] = {}

    def explain_line(self, meaning: str, **style: Any) -> None:
        style.setdefault("color", NEUTRAL)
        self._lines.setdefault(meaning, Line2D([], [], **style))

    def explain_shading(self, meaning: str, alpha: float = 0.15) -> None:
        self._shadings.setdefault(meaning, Patch(color=NEUTRAL, alpha=alpha, linewidth=0))

    def draw_band(
        self, axes: Any, band: Band | None, colour: str, meaning: str, spread: str, **style: Any
    ) -> None:
        """Draw a mean and shade its deviation. `meaning` and `spread` name them in the legend."""
        if not band:
            return
        style = {"linewidth": 1.3} | style
        if band.x[0] == band.x[-1]:
            fill = "white" if "linestyle" in style else None
            style |= {"marker": "o", "markersize": 4, "markerfacecolor": fill, "linestyle": ""}
            meaning += " (one point)"
        axes.plot(band.x, band.mean, color=colour, **style)
        self.explain_line(meaning, **style)
        if band.deviation.any():
            low, high = band.mean - band.deviation, band.mean + band.deviation
            axes.fill_between(band.x, low, high, color=colour, alpha=0.15, linewidth=0)
            self.explain_shading(spread)

    def finish(self, name_methods: bool = True) -> Figure:
        """Add the title and the legend, and make the figure taller to hold them."""
        characters = int(self.figure.get_figwidth() * _CHARACTERS_PER_INCH)
        title = textwrap.wrap(self.title, int(0.9 * characters))
        self.figure.suptitle("\n".join(title), fontsize=10.5)
        entries: list[tuple[str, Artist]] = []
        if name_methods:
            colours = (Patch(color=colour) for _, colour in self.methods)
            entries += zip(self.labels, colours, strict=True)
        entries += [*self._lines.items(), *self._shadings.items()]
        labels, handles = zip(*entries, strict=True)
        columns = _legend_columns(labels, characters)
        self.figure.legend(
            handles, labels, loc="outside lower center", ncols=columns, handlelength=2.6
        )
        lines = len(title) + math.ceil(len(labels) / columns)
        self.figure.set_figheight(self.figure.get_figheight() + 0.2 + _LINE_INCHES * lines)
        return self.figure


def _legend_columns(labels: tuple[str, ...], characters: int) -> int:
    """Return the fewest columns that give the fewest rows within `characters`."""
    for rows in range(1, len(labels)):
        columns = math.ceil(len(labels) / rows)
        widths = (max(map(len, each)) + 9 for each in np.array_split(labels, columns))
        if sum(widths) <= characters:
            return columns
    return 1


def label_steps(axes: Any, labelled: bool = True) -> None:
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(nbins=4)
    axes.set_xlabel("steps" if labelled else "")


def _shorten(name: str) -> str:
    name, head = " ".join(name.split()), _MAX_NAME_LENGTH // 3
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return f"{name[:head]}…{name[head - _MAX_NAME_LENGTH + 1 :]}"
