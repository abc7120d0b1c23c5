"""Write a report's folder: each section's figures and tables, and the HTML page."""

import base64
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from evaluator import __version__
from procgen_kit.reports.paper import tables
from procgen_kit.reports.paper.canvas import STYLE
from procgen_kit.reports.paper.figures import figures
from procgen_kit.reports.paper.sections import Section, count_runs
from procgen_kit.reports.paper.table_formats import Table, as_long_latex, as_markdown, as_wide_latex
from procgen_kit.results.methods import ranked

_MAX_VIDEO_BYTES = 40e6  # The total for all the videos embedded in the page.


def write_report(folder: Path, sections: list[Section], notes: list[str], title: str) -> Path:
    """Write all of a report's files to `folder`, and return the page's path."""
    (folder / ".report").touch()  # This marker keeps the folder out of submission snapshots.
    shown: list[dict[str, Any]] = [
        {
            "setting": each.setting,
            "tables": write_tables(folder, each),
            "figures": list(_write_figures(folder, each)),
            "videos": _videos(folder, each, _MAX_VIDEO_BYTES / len(sections)),
        }
        for each in sections
    ]
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    page = template.render(
        title=title, runs=count_runs(sections), notes=notes, sections=shown, version=__version__
    )
    (folder / "index.html").write_text(page, "utf-8")
    return folder / "index.html"


def write_tables(folder: Path, section: Section) -> dict[str, Table]:
    """Write a section's tables in each format. Return those for the page, by heading."""
    returns, generalization = tables.returns_table(section), tables.generalization_table(section)
    files = {
        ("returns", "md"): as_markdown(returns),
        ("returns", "tex"): as_wide_latex(returns),
        ("returns", "csv"): tables.returns_csv(section),
        ("generalization", "md"): as_markdown(generalization),
        ("generalization", "tex"): as_long_latex(generalization),
        ("generalization", "csv"): tables.generalization_csv(section),
        ("curves", "csv"): tables.curves_csv(section),
    }
    for (name, extension), text in files.items():
        (folder / f"{name}{section.suffix}.{extension}").write_text(text, "utf-8")
    return {"Final returns": returns, "Train, test and gap": generalization}


def _write_figures(folder: Path, section: Section) -> Iterator[tuple[str, str, str]]:
    """Save each figure as PNG and PDF. Yield its heading, its caption and the encoded PNG."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for each in figures(section.drawn):
            png = folder / f"{each.name}{section.suffix}.png"
            each.figure.savefig(png, dpi=150)
            each.figure.set_layout_engine("none")  # Layout is slow, so reuse the PNG's for the PDF.
            each.figure.savefig(png.with_suffix(".pdf"))
            yield each.title, each.caption, _read_base64(png)


def _videos(folder: Path, section: Section, max_bytes: float) -> list[tuple[str, str]]:
    """Pick a video per game: one recorded for this report, otherwise the best method's latest."""
    found: dict[str, tuple[str, Path]] = {}
    for method in ranked(section.methods):
        for run in method.runs:
            recorded = sorted(folder.glob(f"videos{section.suffix}/{run.game}-*.mp4"))[:1]
            pattern = f"videos/{run.game}-*.mp4" if run.all_games else "videos/*.mp4"
            if files := recorded or sorted(run.path.glob(pattern)):
                found.setdefault(run.game, (f"{run.game}: {method.name}", files[-1]))
    videos = []
    size = 0
    for _, (label, path) in sorted(found.items()):
        if (size := size + path.stat().st_size) <= max_bytes:
            videos.append((label, _read_base64(path)))
    return videos


def _read_base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
