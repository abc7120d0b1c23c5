"""Write an idea's page: the verdict, each game's difference, the costs, and both sides' curves."""

from pathlib import Path

from evaluator.judging.curves import read_curves
from evaluator.pages.charts import Chart, line_chart
from evaluator.pages.templates import write_page
from procgen_kit.ideas.outcome import Outcome
from procgen_kit.ideas.record import IdeaFolder


def write_idea_page(folder: IdeaFolder, outcome: Outcome) -> Path:
    charts = {game: _chart(outcome, game) for game in outcome.games}
    values = {"record": folder.record(), "outcome": outcome, "charts": charts}
    values["diff"] = folder.diff_file.read_text()
    return write_page(folder.path / "index.html", "pages/idea.html", **values)


def _chart(outcome: Outcome, game: str) -> tuple[Chart | None, list[str]]:
    """Return a chart with a line for each run, and the side that each line belongs to."""
    lines = [
        (name, curve)
        for name, side in outcome.sides.items()
        for seed in outcome.seeds
        if (curve := read_curves(side.folder.game(game, seed)).get("return"))
    ]
    return line_chart([curve for _, curve in lines]), [f"of-{name}" for name, _ in lines]
