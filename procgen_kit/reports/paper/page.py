"""Write a report's folder: the page, the figures and the tables."""

import base64
import warnings
from pathlib import Path

import jinja2
import matplotlib

from evaluator import __version__
from procgen_kit.reports.paper import tables
from procgen_kit.reports.paper.figures import COLOURS, STYLE, figures
from procgen_kit.reports.paper.methods import Method, shared_games

_MOST_VIDEO_BYTES = 40e6


def ranked(methods: list[Method]) -> list[Method]:
    """Those with the most games first, then those not stopped early, then the best."""
    longest = max(run.steps for each in methods for run in each.runs)

    def merit(method: Method) -> tuple[int, bool, float]:
        far = 2 * max(run.steps for run in method.runs) >= longest
        return len(method.games), far, method.mean_score(list(method.games))

    return sorted(methods, key=merit, reverse=True)


def write_report(folder: Path, methods: list[Method], notes: list[str], title: str) -> None:
    """`methods` are in their order of merit."""
    drawn = methods[: len(COLOURS)]
    games, notes = shared_games(drawn), list(notes)
    if len(drawn) < len(methods):
        notes.insert(
            0,
            f"The figures show the best {len(drawn)} of {len(methods)} methods; the tables, all.",
        )
    if any(len(each.games) > len(games) for each in drawn):
        notes.insert(
            0,
            f"Mean scores are over the games that all methods have: {', '.join(games) or 'none'}.",
        )

    shown = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for each in figures(drawn, games):
            each.figure.savefig(folder / f"{each.name}.png", dpi=150)
            each.figure.set_layout_engine(
                "none"
            )  # Keep the layout just found: it is the slow part.
            each.figure.savefig(folder / f"{each.name}.pdf")
            shown.append((each.title, each.caption, _inline(folder / f"{each.name}.png")))

    rows = tables.final_rows(methods, shared_games(methods))
    (folder / "returns.md").write_text(tables.as_markdown(rows))
    (folder / "returns.csv").write_text(tables.as_csv(methods))
    (folder / "returns.tex").write_text(tables.as_latex(rows))
    template = Path(__file__).with_name("page.html").read_text()
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(template)
        .render(
            title=title,
            runs=sum(len(each.runs) for each in methods),
            notes=notes,
            rows=rows,
            figures=shown,
            videos=_videos(folder, methods),
            version=__version__,
        )
    )
    (folder / ".report").touch()  # So that no snapshot of the submission takes it in.
    (folder / "index.html").write_text(page)


def _videos(folder: Path, methods: list[Method]) -> list[tuple[str, str]]:
    """One of each game: filmed for this report, or else the latest that the best method has."""
    found: dict[str, tuple[str, Path]] = {}
    for method in methods:
        for run in method.runs:
            made = sorted(folder.glob(f"videos/{run.game}-*.mp4"))[:1]
            if films := made or sorted(run.path.glob("videos/*.mp4")):
                found.setdefault(run.game, (f"{run.game}: {method.name}", films[-1]))
    videos, size = [], 0
    for _, (label, path) in sorted(found.items()):
        if (size := size + path.stat().st_size) <= _MOST_VIDEO_BYTES:
            videos.append((label, _inline(path)))
    return videos


def _inline(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
