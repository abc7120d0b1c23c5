"""Write a report's folder: the HTML page, the figures, and the table of final returns.

The table is written as Markdown, CSV and LaTeX, with method names escaped for each format.
"""

import base64
import csv
import io
import re
import statistics
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib

from evaluator import __version__
from procgen_kit.reports.paper.figures import COLOURS, STYLE, figures
from procgen_kit.reports.paper.methods import Method, shared_games

_MAX_VIDEO_BYTES = 40e6  # The total for all the videos embedded in the page.
Rows = list[list[str]]
_LATEX_COLUMNS = 4  # The number of methods in each LaTeX table, so that the table fits on a page.
_LATEX_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "±": r"$\pm$",
}


def ranked(methods: list[Method]) -> list[Method]:
    """Sort best first: by games played, by reaching half the longest run's steps, then by score."""
    longest = max(run.steps for each in methods for run in each.runs)

    def rank(method: Method) -> tuple[int, bool, float]:
        trained_long = 2 * max(run.steps for run in method.runs) >= longest
        return len(method.games), trained_long, method.mean_score(list(method.games))

    return sorted(methods, key=rank, reverse=True)


def write_report(folder: Path, methods: list[Method], notes: list[str], title: str) -> None:
    """Write all of a report's files to `folder`. `methods` must be sorted best first."""
    drawn = methods[: len(COLOURS)]
    games = shared_games(drawn)
    if len(drawn) < len(methods):
        counts = f"{len(drawn)} of {len(methods)}"
        notes = [f"The figures show the best {counts} methods. The tables show all.", *notes]
    if any(len(each.games) > len(games) for each in drawn):
        names = ", ".join(games) or "none"
        notes = [f"Mean scores cover only the games that all methods played: {names}.", *notes]

    shown = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for each in figures(drawn, games):
            each.figure.savefig(folder / f"{each.name}.png", dpi=150)
            each.figure.set_layout_engine("none")  # Layout is slow, so reuse the PNG's for the PDF.
            each.figure.savefig(folder / f"{each.name}.pdf")
            shown.append((each.title, each.caption, _read_base64(folder / f"{each.name}.png")))

    rows = final_rows(methods, shared_games(methods))
    (folder / "returns.md").write_text(as_markdown(rows))
    (folder / "returns.csv").write_text(as_csv(methods))
    (folder / "returns.tex").write_text(as_latex(rows))
    source = Path(__file__).with_name("page.html").read_text()
    template = jinja2.Environment(autoescape=True).from_string(source)
    page = template.render(
        title=title,
        runs=sum(len(each.runs) for each in methods),
        notes=notes,
        rows=rows,
        figures=shown,
        videos=_videos(folder, methods),
        version=__version__,
    )
    (folder / ".report").touch()  # This marker keeps the folder out of submission snapshots.
    (folder / "index.html").write_text(page)


def _videos(folder: Path, methods: list[Method]) -> list[tuple[str, str]]:
    """Pick a video per game: one recorded for this report, otherwise the best method's latest."""
    found: dict[str, tuple[str, Path]] = {}
    for method in methods:
        for run in method.runs:
            recorded = sorted(folder.glob(f"videos/{run.game}-*.mp4"))[:1]
            if files := recorded or sorted(run.path.glob("videos/*.mp4")):
                found.setdefault(run.game, (f"{run.game}: {method.name}", files[-1]))
    videos = []
    size = 0
    for _, (label, path) in sorted(found.items()):
        if (size := size + path.stat().st_size) <= _MAX_VIDEO_BYTES:
            videos.append((label, _read_base64(path)))
    return videos


def _read_base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def final_rows(methods: list[Method], shared: list[str]) -> Rows:
    """Return the table of final returns: a header, a row per game, and summary rows."""
    rows = [["game", *(each.name for each in methods)]]
    for game in sorted({game for each in methods for game in each.games}):
        cells = (_mean_and_std_text(m.returns(game)) if game in m.games else "-" for m in methods)
        rows.append([game, *cells])
    if shared:
        means = (f"{each.mean_score(shared):.3f}" for each in methods)
        rows.append([f"mean score ({len(shared)} games)", *means])
    seeds = (_range_text([len(runs) for runs in each.games.values()]) for each in methods)
    rows.append(["seeds", *seeds])
    rows.append(["steps", *(_range_text([run.steps for run in m.runs], ",") for m in methods)])
    rows.append(["from", *(", ".join(sorted({run.basis for run in m.runs})) for m in methods)])
    return rows


def as_markdown(rows: Rows) -> str:
    cells = [
        [re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(c.split())) for c in row] for row in rows
    ]
    cells.insert(1, ["---", *["--:"] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(row)} |\n" for row in cells)


def as_csv(methods: list[Method]) -> str:
    """Return CSV with one row for each method and game, in full precision."""
    writer = csv.writer(text := io.StringIO())
    statistic_names = ["return_mean", "return_std", "score_mean", "score_std"]
    writer.writerow(["method", "game", "seeds", *statistic_names])
    for method in methods:
        # A leading quote stops a spreadsheet from running the name as a formula.
        name = re.sub(r"^(?=[=+\-@\t\r])", "'", method.name)
        for game, runs in method.games.items():
            numbers = (*_mean_and_std(method.returns(game)), *_mean_and_std(method.scores(game)))
            writer.writerow([name, game, len(runs), *numbers])
    return text.getvalue()


def as_latex(rows: Rows) -> str:
    summary_rows = ("mean score", "seeds", "steps", "from")
    games = sum(not row[0].startswith(summary_rows) for row in rows[1:])
    tables = []
    for first in range(1, len(rows[0]), _LATEX_COLUMNS):
        part = [[row[0], *row[first : first + _LATEX_COLUMNS]] for row in rows]
        head, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in part)
        columns = r">{\raggedleft\arraybackslash}p{0.17\linewidth}" * (len(part[0]) - 1)
        lines = [rf"\begin{{tabular}}{{l{columns}}}", r"\toprule", head, r"\midrule", *body[:games]]
        lines += [r"\midrule", *body[games:], r"\bottomrule", r"\end{tabular}"]
        tables.append("\n".join(lines))
    return "% Needs \\usepackage{array, booktabs}.\n" + "\n\n".join(tables) + "\n"


def _range_text(values: list[int], spec: str = "") -> str:
    return " to ".join(format(each, spec) for each in sorted({min(values), max(values)}))


def _mean_and_std(values: Sequence[float]) -> tuple[float, float | None]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _mean_and_std_text(values: Sequence[float]) -> str:
    mean, deviation = _mean_and_std(values)
    return f"{mean:.2f}" + ("" if deviation is None else f" ± {deviation:.2f}")


def _escape_latex(text: str) -> str:
    """Escape `text`. pdfLaTeX fails on characters that its fonts lack, so those become U+XXXX."""
    return "".join(
        _LATEX_ESCAPES.get(c, c)
        if c in _LATEX_ESCAPES or " " <= c <= "~" or (c <= "ÿ" and c.isalpha() and c not in "ÐðÞþ")
        else f"U+{ord(c):04X}"
        for c in unicodedata.normalize("NFC", " ".join(text.split()))
    )
