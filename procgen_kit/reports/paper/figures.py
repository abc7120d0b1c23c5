"""A report's figures."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from evaluator.rules.published import published_curve
from evaluator.scoring import aggregates
from procgen_kit.reports.paper.methods import SECONDS, STEPS, Band, Method

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs is still a name.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_PUBLISHED: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1.2, "zorder": 1}
_LONGEST_NAME = 60


class Drawn(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def figures(methods: list[Method], games: list[str]) -> Iterator[Drawn]:
    """Of at most as many methods as there are colours. `games` are those that all have played."""
    yield _curves(methods)
    if games:
        yield _aggregate(methods, games)
        if any(each.gap(games) for each in methods):
            yield _gap(methods, games)
        samples = [each.sample(games) for each in methods]
        yield _intervals(methods, samples)
        yield _profiles(methods, samples)


def _curves(methods: list[Method]) -> Drawn:
    games = sorted({game for each in methods for game in each.games})
    across = min(4, len(games))
    down = math.ceil(len(games) / across)
    figure, published = _figure(max(6, 2.6 * across), 2.1 * down + 0.6, methods), False
    for place, game in enumerate(games, 1):
        axes = figure.add_subplot(down, across, place, title=game)
        for method, colour in zip(methods, COLOURS, strict=False):
            _draw(axes, method.curve(game) if game in method.games else None, colour)
        published |= _draw_published(axes, methods, [game], scored=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=4)
        axes.set(
            xlabel="steps" * (place > len(games) - across),
            ylabel="return" * ((place - 1) % across == 0),
        )
    _legend(figure, methods, published)
    caption = "Training returns: the mean ± standard deviation of the seeds that have come so far."
    return Drawn("curves", "Learning curves", caption, figure)


def _aggregate(methods: list[Method], games: list[str]) -> Drawn:
    figure = _figure(9, 3.2, methods)
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for method, colour in zip(methods, COLOURS, strict=False):
        _draw(by_steps, method.aggregate(games, STEPS), colour)
        band = method.aggregate(games, SECONDS)
        _draw(by_time, band and band._replace(x=band.x / 60), colour)
    by_steps.set(xlabel="steps", ylabel="mean score")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="minutes")
    _legend(figure, methods, _draw_published(by_steps, methods, games, scored=True))
    caption = "The mean training score over the games ± its standard error, as far as all games go."
    return Drawn("aggregate", "Against steps and time", caption, figure)


def _gap(methods: list[Method], games: list[str]) -> Drawn:
    figure = _figure(9, 3.2, methods)
    tests = [each.aggregate(games, STEPS, test=True) for each in methods]
    *curves, ends = figure.subplots(1, 1 + any(tests), sharey=True, squeeze=False)[0]
    for place, (method, test, colour) in enumerate(zip(methods, tests, COLOURS, strict=False)):
        if test:
            _draw(curves[0], method.aggregate(games, STEPS), colour)
            _draw(curves[0], test, colour, linestyle=":")
        if gap := method.gap(games):
            ends.plot([place] * 2, gap, color=colour, marker="o", markevery=[0])
            ends.plot(place, gap[1], color=colour, marker="o", markerfacecolor="white")
            ends.annotate(
                f"{gap[0] - gap[1]:+.3f}",
                (place, min(gap)),
                (0, -13),
                textcoords="offset points",
                ha="center",
                fontsize=8,
            )
    for axes in curves:
        axes.set(xlabel="steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    ends.set(xticks=[], xlim=(-0.5, len(methods) - 0.5), xlabel="at the end, with train less test")
    figure.axes[0].set(ylabel="mean score")
    _legend(figure, methods)
    caption = (
        "Solid and filled: the training levels. Dotted and hollow: unseen levels, or the rollout's."
    )
    return Drawn("generalization", "Train against test", caption, figure)


def _intervals(methods: list[Method], samples: list[aggregates.ScoreSample]) -> Drawn:
    figure = Figure((9, 1 + 0.35 * len(methods)), layout="constrained")
    statistics = {"mean": aggregates.mean, "interquartile mean": aggregates.interquartile_mean}
    for axes, (title, statistic) in zip(
        figure.subplots(1, 2, sharey=True), statistics.items(), strict=True
    ):
        for place, (sample, colour) in enumerate(zip(samples, COLOURS, strict=False)):
            value, low, high = sample.interval(statistic)
            axes.barh(place, high - low, 0.6, low, color=colour, alpha=0.6)
            axes.vlines(value, place - 0.3, place + 0.3, color="black")
            if math.isclose(low, high):
                axes.annotate("no interval", (value, place), (4, -3), textcoords="offset points")
        axes.set(title=title, xlabel="score", ylim=(len(methods) - 0.5, -0.5))
        axes.set_yticks(range(len(methods)), [_short(each.name, 40) for each in methods])
        axes.use_sticky_edges = False
        axes.locator_params("x", nbins=5)
    caption = (
        "95% stratified bootstrap intervals (Agarwal et al., 2021), over as many seeds as every "
        "game has. With one seed they are over its episodes, and leave out the luck of training."
    )
    return Drawn("intervals", "Final scores", caption, figure)


def _profiles(methods: list[Method], samples: list[aggregates.ScoreSample]) -> Drawn:
    figure = _figure(6, 3.2, methods)
    axes, every = figure.subplots(), np.concatenate([each.scores.ravel() for each in samples])
    margin = 0.05 * np.ptp(every) + 1e-3
    x = np.linspace(every.min() - margin, every.max() + margin, 120)
    for sample, colour in zip(samples, COLOURS, strict=False):
        resampled = sample.resampled[:1000].reshape(1000, -1)
        low, high = np.percentile([(resampled > each).mean(1) for each in x], [2.5, 97.5], axis=1)
        axes.plot(x, (sample.scores.reshape(-1, 1) > x).mean(0), color=colour)
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="score", ylabel="share of runs above it")
    _legend(figure, methods)
    return Drawn(
        "profiles", "Performance profiles", "With 95% bands, from the same bootstrap.", figure
    )


def _figure(width: float, height: float, methods: list[Method]) -> Figure:
    return Figure((width, height + 0.18 * len(methods)), layout="constrained")


def _draw(axes: Any, band: Band | None, colour: str, **style: Any) -> None:
    if band:
        one_point = {"marker": "o"} if band.x[0] == band.x[-1] else {}
        axes.plot(band.x, band.mean, color=colour, linewidth=1.3, **style | one_point)
        axes.fill_between(
            band.x,
            band.mean - band.deviation,
            band.mean + band.deviation,
            color=colour,
            alpha=0.15,
            linewidth=0,
        )


def _draw_published(axes: Any, methods: list[Method], games: list[str], scored: bool) -> bool:
    """As far as the runs go, if they all played what the published ones did."""
    runs = [run for each in methods for game in games for run in each.games.get(game, ())]
    settings = {run.game: run.settings for run in runs}
    if len({(run.settings.distribution_mode, run.settings.num_levels) for run in runs}) > 1:
        return False
    curves = [
        published_curve(settings[g].env_name, settings[g].distribution_mode, settings[g].num_levels)
        for g in games
    ]
    found = [each for each in curves if each]
    last = max((run.train[-1, STEPS] for run in runs if len(run.train)), default=0)
    if len(found) < len(games) or last < found[0][0][0]:
        return False
    steps, values = np.array(found[0][0]), np.array([returns for _, returns in found])
    if scored:
        values = np.array(
            [
                [settings[g].score_range.score(v) for v in row]
                for g, row in zip(games, values, strict=True)
            ]
        )
    x = [*steps[steps < last], min(last, steps[-1])]
    axes.plot(x, np.interp(x, steps, values.mean(0)), **_PUBLISHED)
    return True


def _legend(figure: Figure, methods: list[Method], published: bool = False) -> None:
    lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(methods)]]
    names = [_short(each.name, _LONGEST_NAME) for each in methods]
    if published:
        lines, names = [*lines, Line2D([], [], **_PUBLISHED)], [*names, "published PPO"]
    columns = max(1, int(figure.get_figwidth() * 12 // (max(map(len, names)) + 6)))
    figure.legend(lines, names, loc="outside lower center", ncols=min(columns, len(names)))


def _short(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most // 3]}…{name[most // 3 - most + 1 :]}"
