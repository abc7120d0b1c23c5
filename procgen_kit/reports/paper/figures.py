"""Draw a report's figures with Matplotlib."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from evaluator.documents.text import pluralise
from evaluator.scoring import statistics
from procgen_kit.reports.paper.canvas import Canvas, label_steps
from procgen_kit.reports.paper.sections import Section
from procgen_kit.results.methods import Method
from procgen_kit.results.names import levels_text
from procgen_kit.results.run import DIAGNOSTICS, SECONDS, STEPS

_SPLIT_STYLES: dict[str, dict[str, Any]] = {"train": {}, "test": {"linestyle": "--"}}
_PUBLISHED_MARKERS = {("PPO", 0): "s", ("PPO", 200): "D", ("PPG", 0): "^"}
_DEVIATION = "± s.d. over seeds"
_ERROR = "± standard error"


class ReportFigure(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def figures(section: Section) -> Iterator[ReportFigure]:
    """Yield the figures for a section that has no more methods than there are colours."""
    yield _curves(section)
    if games := section.shared_games:
        yield _aggregate(section)
        if any(each.gap_source for each in section.methods):
            yield _generalization(section)
        samples = [each.run_scores(games) for each in section.methods]
        yield _intervals(section, samples)
        yield _profiles(section, samples)
    runs = [run for each in section.methods for run in each.runs]
    if keys := [key for key in DIAGNOSTICS if any(key in run.diagnostics for run in runs)]:
        yield _diagnostics(section, keys)


def _curves(section: Section) -> ReportFigure:
    games, title = section.games, "Learning curves"
    columns = min(4, len(games))
    rows = math.ceil(len(games) / columns)
    height = 2.9 if len(games) <= 2 else 1.9 * rows + 0.3
    canvas = Canvas(
        section, f"{title} at temperature 1", max(6.5, 2.6 * columns), height, curves=True
    )
    for index, game in enumerate(games):
        axes = canvas.figure.add_subplot(rows, columns, index + 1, title=game)
        for method, colour in canvas.methods:
            for split, style in _SPLIT_STYLES.items():
                band = method.curve(game, test=split == "test")
                canvas.draw_band(axes, band, colour, split, _DEVIATION, **style)
        _draw_published(canvas, axes, section, [game], ("train", "test"), normalise=False)
        label_steps(axes, index >= len(games) - columns)
        axes.set_ylabel("return" if index % columns == 0 else "")
    caption = (
        "Returns on the training levels (train) and in tests on unseen levels (test): mean ± "
        "standard deviation over the seeds that reached each step."
    )
    return ReportFigure("curves", title, caption, canvas.finish())


def _aggregate(section: Section) -> ReportFigure:
    games, title = section.shared_games, "Mean training score"
    canvas = Canvas(section, f"{title} over {pluralise(len(games), 'game')}", 9, 3, curves=True)
    by_steps, by_time = canvas.figure.subplots(1, 2, sharey=True)
    for method, colour in canvas.methods:
        canvas.draw_band(by_steps, method.aggregate(games, STEPS), colour, "train", _ERROR)
        if band := method.aggregate(games, SECONDS):
            canvas.draw_band(by_time, band._replace(x=band.x / 60), colour, "train", _ERROR)
    _draw_published(canvas, by_steps, section, games, ("train",), normalise=True)
    label_steps(by_steps)
    by_steps.set(ylabel="mean score")
    by_time.set(xlabel="minutes")
    caption = "Mean training score over games ± standard error, in the range that all games cover."
    return ReportFigure("aggregate", title, caption, canvas.finish())


def _generalization(section: Section) -> ReportFigure:
    games, title = section.shared_games, "Train and test scores"
    tested = any(each.aggregate(games, STEPS, test=True) for each in section.methods)
    heading = f"{title} over {pluralise(len(games), 'game')}"
    canvas = Canvas(section, heading, 9 if tested else 6.5, 3.2, curves=tested)
    panels = canvas.figure.subplots(1, 2 if tested else 1, sharey=True, squeeze=False)[0]
    if tested:
        for method, colour in canvas.methods:
            for split, style in _SPLIT_STYLES.items():
                band = method.aggregate(games, STEPS, test=split == "test")
                canvas.draw_band(panels[0], band, colour, split, _ERROR, **style)
        _draw_published(canvas, panels[0], section, games, ("train", "test"), normalise=True)
        label_steps(panels[0])
        panels[0].set(title="During training, at temperature 1")
    _draw_gaps(canvas, panels[-1], games)
    panels[0].set(ylabel="mean score")
    caption = "Each final gap compares train and test at one temperature, which is stated."
    return ReportFigure("generalization", title, caption, canvas.finish())


def _draw_gaps(canvas: Canvas, axes: Any, games: list[str]) -> None:
    for x, (method, colour) in enumerate(canvas.methods):
        if gap := method.gap(games):
            axes.plot([x, x], gap, color=colour, marker="o", markevery=[0])
            axes.plot(x, gap[1], color=colour, marker="o", markerfacecolor="white")
            style: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "fontsize": 8}
            axes.annotate(f"{gap[0] - gap[1]:+.3f}", (x, max(gap)), (0, 6), **style)
    canvas.explain_line("final train", marker="o", linestyle="")
    canvas.explain_line("final test", marker="o", linestyle="", markerfacecolor="white")
    methods = [method for method, _ in canvas.methods]
    settings = {each.gap_source.settings for each in methods if each.gap_source}
    title = "Final gap (train − test)"
    if len(settings) == 1:
        title += f", at {next(iter(settings))}"
    ticks = [_gap_tick(each, 48 // len(methods), len(settings) > 1) for each in methods]
    axes.set_xticks(range(len(ticks)), ticks, fontsize=8 if len(ticks) < 5 else 6.5)
    axes.set(xlim=(-0.5, len(ticks) - 0.5), title=textwrap.fill(title, 50))
    axes.grid(False, axis="x")
    for each in canvas.figure.axes:
        each.margins(y=0.12)


def _gap_tick(method: Method, width: int, with_settings: bool) -> str:
    lines = textwrap.wrap(method.name, width, max_lines=2, placeholder="…")
    if not method.gap_source:
        lines.append("(no gap)")
    elif with_settings:
        lines += textwrap.wrap(f"at {method.gap_source.settings}", max(width, 11))
    return "\n".join(lines)


def _intervals(section: Section, samples: Sequence[statistics.RunScores]) -> ReportFigure:
    title, count = "Final scores", len(samples)
    canvas = Canvas(section, _final_title(section), 9, 0.8 + 0.35 * count, final=True)
    estimates = {
        "mean": list(map(statistics.mean_score, samples)),
        "interquartile mean": [
            statistics.Interval(statistics.interquartile_mean(s)) for s in samples
        ],
    }
    canvas.explain_line("estimate", marker="|", markersize=10, linestyle="", color="black")
    panels = canvas.figure.subplots(1, 2, sharey=True)
    for axes, (name, intervals) in zip(panels, estimates.items(), strict=True):
        for y, (method, colour) in enumerate(canvas.methods):
            value, low, high = intervals[y]
            if low is not None and high is not None:
                axes.barh(y, high - low, 0.6, low, color=colour, alpha=0.6)
                canvas.explain_shading("95% interval over training runs", alpha=0.4)
            axes.vlines(value, y - 0.3, y + 0.3, color="black")
            above = section.methods[y - 1]
            if y and (method.has_test_returns != above.has_test_returns or method.unlike(above)):
                axes.axhline(y - 0.5, color="0.4", linewidth=0.8)
        axes.set(title=name, xlabel="score", ylim=(count - 0.5, -0.5))
        axes.set_yticks(range(count), [textwrap.fill(each, 40) for each in canvas.labels])
        axes.use_sticky_edges = False
        axes.locator_params("x", nbins=5)
    caption = (
        f"The mean score with Welch's t interval, and the interquartile mean. "
        f"{statistics.NO_INTERVAL} A line separates methods whose scores are not comparable."
    )
    return ReportFigure("intervals", title, caption, canvas.finish(name_methods=False))


def _profiles(section: Section, samples: Sequence[statistics.RunScores]) -> ReportFigure:
    canvas = Canvas(section, _final_title(section), 6.5, 3, final=True)
    axes = canvas.figure.subplots()
    by_method = [statistics.score_matrix(each).ravel() for each in samples]
    scores = np.concatenate(by_method)
    margin = 0.05 * np.ptp(scores) + 1e-3
    x = np.linspace(scores.min() - margin, scores.max() + margin, 120)
    for own, (_, colour) in zip(by_method, canvas.methods, strict=True):
        axes.plot(x, (own[:, None] > x).mean(0), color=colour)
    axes.set(xlabel="score threshold", ylabel="fraction of runs above the threshold")
    caption = "The fraction of runs above each score (Agarwal et al., 2021)."
    return ReportFigure("profiles", "Performance profiles", caption, canvas.finish())


def _final_title(section: Section) -> str:
    tested = {each.has_test_returns for each in section.methods}
    scores = "scores" if len(tested) > 1 else "test scores" if True in tested else "training scores"
    return f"Final {scores} over {pluralise(len(section.shared_games), 'game')}"


def _diagnostics(section: Section, keys: list[str]) -> ReportFigure:
    games, title = section.games, "Training diagnostics"
    height = 0.7 + len(games) * (1.5 if len(games) <= 4 else 0.85)
    canvas = Canvas(section, title, max(6.5, 2.6 * len(keys)), height)
    grid = canvas.figure.subplots(len(games), len(keys), squeeze=False)
    for game, panels in zip(games, grid, strict=True):
        for key, axes in zip(keys, panels, strict=True):
            for method, colour in canvas.methods:
                band = method.diagnostic(game, key)
                canvas.draw_band(axes, band, colour, "mean over seeds", _DEVIATION, linewidth=1)
            label_steps(axes, game == games[-1])
            axes.locator_params("y", nbins=3)
            axes.tick_params(labelsize=7.5)
            axes.set_title(DIAGNOSTICS[key] if game == games[0] else "")
            if not axes.lines:
                axes.set(xticks=[], yticks=[])
                axes.text(0.5, 0.5, "not logged", ha="center", transform=axes.transAxes)
            elif key == "vf_explained_var" and axes.get_ylim()[0] < -1 < axes.dataLim.y1:
                axes.set_ylim(-1, 1)  # Early values can be far below zero, and hide the rest.
        panels[0].set_ylabel(game)
    canvas.figure.align_ylabels(grid[:, 0])
    caption = (
        "The policy's entropy, the KL divergence of each update, the value function's explained "
        "variance (shown from −1), and the training episodes' length in steps."
    )
    return ReportFigure("diagnostics", title, caption, canvas.finish())


def _draw_published(
    canvas: Canvas,
    axes: Any,
    section: Section,
    games: list[str],
    splits: tuple[str, ...],
    normalise: bool,
) -> None:
    """Draw the published curves that match some method's settings, as their mean over `games`."""
    for levels in section.levels:
        methods = [each for each in section.methods if each.levels == levels]
        runs = [r for each in methods for g in games for r in each.games.get(g, ()) if r.published]
        by_game = {run.game: run for run in runs}
        if len(by_game) < len(games):
            continue
        last = max(run.steps for run in runs)
        for index, curve in enumerate(runs[0].published):
            if curve.split not in splits or last < curve.steps[0]:
                continue
            values = [np.array(by_game[game].published[index].returns) for game in games]
            if normalise:
                ranges = (by_game[game].settings.score_range for game in games)
                values = [each.score(row) for each, row in zip(ranges, values, strict=True)]
            published = [each for each in curve.steps if each <= last]
            x = [*published, min(last, curve.steps[-1])]  # Stop at the end of the longest run.
            style = _published_style(curve.algorithm, levels, curve.split)
            y = np.interp(x, curve.steps, np.mean(values, 0))
            axes.plot(x, y, markevery=slice(len(published)), zorder=1.5, **style)
            meaning = f"published {curve.algorithm}, {curve.split}"
            if len(section.levels) > 1:
                meaning += f" ({levels_text(levels)})"
            canvas.explain_line(meaning, **style)


def _published_style(algorithm: str, levels: int, split: str) -> dict[str, Any]:
    return _SPLIT_STYLES[split] | {
        "color": "0.55",
        "linewidth": 1,
        "marker": _PUBLISHED_MARKERS[algorithm, levels],
        "markersize": 3.5,
        "markerfacecolor": "white" if split == "test" else "0.55",
    }
