"""Draw a report's figures with Matplotlib."""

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

# The Okabe-Ito palette for colour-blind readers, with brown in place of its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Dollar signs in a method's name are text, not maths.
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default Type 3 fonts.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_PUBLISHED_STYLE: dict[str, Any] = {
    "color": "0.6",
    "linestyle": "--",
    "linewidth": 1.2,
    "zorder": 1,
}
_MAX_NAME_LENGTH = 60


class ReportFigure(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def figures(methods: list[Method], games: list[str]) -> Iterator[ReportFigure]:
    """Yield the figures for up to `len(COLOURS)` methods, all of which have played `games`."""
    yield _curves(methods)
    if games:
        yield _aggregate(methods, games)
        if any(each.gap(games) for each in methods):
            yield _gap(methods, games)
        samples = [each.sample(games) for each in methods]
        yield _intervals(methods, samples)
        yield _profiles(methods, samples)


def _curves(methods: list[Method]) -> ReportFigure:
    games = sorted({game for each in methods for game in each.games})
    columns = min(4, len(games))
    rows = math.ceil(len(games) / columns)
    figure = _figure(max(6, 2.6 * columns), 2.1 * rows + 0.6, methods)
    published = False
    for index, game in enumerate(games):
        axes = figure.add_subplot(rows, columns, index + 1, title=game)
        for method, colour in zip(methods, COLOURS, strict=False):
            _draw_band(axes, method.curve(game) if game in method.games else None, colour)
        published |= _draw_published(axes, methods, [game], normalise=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=4)
        axes.set_xlabel("steps" if index >= len(games) - columns else "")
        axes.set_ylabel("return" if index % columns == 0 else "")
    _add_legend(figure, methods, published)
    caption = "Training return: mean ± standard deviation over the seeds that reached each step."
    return ReportFigure("curves", "Learning curves", caption, figure)


def _aggregate(methods: list[Method], games: list[str]) -> ReportFigure:
    figure = _figure(9, 3.2, methods)
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for method, colour in zip(methods, COLOURS, strict=False):
        _draw_band(by_steps, method.aggregate(games, STEPS), colour)
        band = method.aggregate(games, SECONDS)
        _draw_band(by_time, band and band._replace(x=band.x / 60), colour)
    by_steps.set(xlabel="steps", ylabel="mean score")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(xlabel="minutes")
    _add_legend(figure, methods, _draw_published(by_steps, methods, games, normalise=True))
    caption = "Mean training score over games ± standard error, in the range that all games cover."
    return ReportFigure("aggregate", "Mean score against steps and time", caption, figure)


def _gap(methods: list[Method], games: list[str]) -> ReportFigure:
    figure = _figure(9, 3.2, methods)
    tests = [each.aggregate(games, STEPS, test=True) for each in methods]
    *curves, final = figure.subplots(1, 2 if any(tests) else 1, sharey=True, squeeze=False)[0]
    for x, (method, test, colour) in enumerate(zip(methods, tests, COLOURS, strict=False)):
        if test:
            _draw_band(curves[0], method.aggregate(games, STEPS), colour)
            _draw_band(curves[0], test, colour, linestyle=":")
        if gap := method.gap(games):
            final.plot([x, x], gap, color=colour, marker="o", markevery=[0])
            final.plot(x, gap[1], color=colour, marker="o", markerfacecolor="white")
            style: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "fontsize": 8}
            final.annotate(f"{gap[0] - gap[1]:+.3f}", (x, min(gap)), (0, -13), **style)
    for axes in curves:
        axes.set(xlabel="steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    final.set(xticks=[], xlim=(-0.5, len(methods) - 0.5))
    final.set(xlabel="final generalisation gap (train − test)")
    figure.axes[0].set(ylabel="mean score")
    _add_legend(figure, methods)
    caption = (
        "Solid lines and filled markers show scores on the training levels. Dotted lines and "
        "hollow markers show scores on unseen levels, or in the rollout."
    )
    return ReportFigure("generalization", "Training and test scores", caption, figure)


def _intervals(methods: list[Method], samples: list[aggregates.ScoreSample]) -> ReportFigure:
    figure = Figure((9, 1 + 0.35 * len(methods)), layout="constrained")
    statistics = {"mean": aggregates.mean, "interquartile mean": aggregates.interquartile_mean}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, statistic) in zip(panels, statistics.items(), strict=True):
        for y, (sample, colour) in enumerate(zip(samples, COLOURS, strict=False)):
            value, low, high = sample.interval(statistic)
            axes.barh(y, high - low, 0.6, low, color=colour, alpha=0.6)
            axes.vlines(value, y - 0.3, y + 0.3, color="black")
            if math.isclose(low, high):
                axes.annotate("no interval", (value, y), (4, -3), textcoords="offset points")
        axes.set(title=title, xlabel="score", ylim=(len(methods) - 0.5, -0.5))
        axes.set_yticks(range(len(methods)), [_shorten(each.name, 40) for each in methods])
        axes.use_sticky_edges = False
        axes.locator_params("x", nbins=5)
    caption = (
        "95% stratified bootstrap intervals (Agarwal et al., 2021), with the same number of seeds "
        "for every game. With only one seed, the interval is over that seed's episodes, and does "
        "not include the variation between training runs."
    )
    return ReportFigure("intervals", "Final scores", caption, figure)


def _profiles(methods: list[Method], samples: list[aggregates.ScoreSample]) -> ReportFigure:
    figure = _figure(6, 3.2, methods)
    axes = figure.subplots()
    scores = np.concatenate([each.scores.ravel() for each in samples])
    margin = 0.05 * np.ptp(scores) + 1e-3
    x = np.linspace(scores.min() - margin, scores.max() + margin, 120)
    for sample, colour in zip(samples, COLOURS, strict=False):
        resampled = sample.resampled[:1000].reshape(-1, sample.scores.size)
        low, high = np.percentile([(resampled > each).mean(1) for each in x], [2.5, 97.5], axis=1)
        axes.plot(x, (sample.scores.reshape(-1, 1) > x).mean(0), color=colour)
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel="score threshold", ylabel="fraction of runs above the threshold")
    _add_legend(figure, methods)
    caption = "The fraction of runs above each score, with 95% stratified bootstrap bands."
    return ReportFigure("profiles", "Performance profiles", caption, figure)


def _figure(width: float, height: float, methods: list[Method]) -> Figure:
    return Figure((width, height + 0.18 * len(methods)), layout="constrained")


def _draw_band(axes: Any, band: Band | None, colour: str, **style: Any) -> None:
    if band:
        one_point = {"marker": "o"} if band.x[0] == band.x[-1] else {}
        axes.plot(band.x, band.mean, color=colour, linewidth=1.3, **style | one_point)
        low, high = band.mean - band.deviation, band.mean + band.deviation
        axes.fill_between(band.x, low, high, color=colour, alpha=0.15, linewidth=0)


def _draw_published(axes: Any, methods: list[Method], games: list[str], normalise: bool) -> bool:
    """Draw the published PPO curve if one matches the runs' settings. Return whether it did."""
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
    steps = np.array(found[0][0])
    values = np.array([returns for _, returns in found])
    if normalise:
        ranges = [settings[game].score_range for game in games]
        values = np.array([each.score(row) for each, row in zip(ranges, values, strict=True)])
    x = [*steps[steps < last], min(last, steps[-1])]  # Stop at the end of the longest run.
    axes.plot(x, np.interp(x, steps, values.mean(0)), **_PUBLISHED_STYLE)
    return True


def _add_legend(figure: Figure, methods: list[Method], published: bool = False) -> None:
    lines = [Line2D([], [], color=colour) for colour in COLOURS[: len(methods)]]
    names = [_shorten(each.name, _MAX_NAME_LENGTH) for each in methods]
    if published:
        lines, names = [*lines, Line2D([], [], **_PUBLISHED_STYLE)], [*names, "published PPO"]
    columns = max(1, int(figure.get_figwidth() * 12 // (max(map(len, names)) + 6)))
    figure.legend(lines, names, loc="outside lower center", ncols=min(columns, len(names)))


def _shorten(name: str, limit: int) -> str:
    head = limit // 3
    return name if len(name) <= limit else f"{name[:head]}…{name[head - limit + 1 :]}"
