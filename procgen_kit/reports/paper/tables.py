"""The table of final returns, as Markdown, CSV and LaTeX. A method's name stays text in each."""

import csv
import io
import re
import statistics
import unicodedata
from collections.abc import Sequence

from procgen_kit.reports.paper.methods import Method

Rows = list[list[str]]
_ACROSS = 4  # Methods in each of LaTeX's tables, so that it fits a page.
_LATEX = {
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


def final_rows(methods: list[Method], shared: list[str]) -> Rows:
    """A row a game and a column a method, under a row of headings."""
    rows = [["game", *(each.name for each in methods)]]
    for game in sorted({game for each in methods for game in each.games}):
        rows.append(
            [game, *(_spread(m.returns(game)) if game in m.games else "-" for m in methods)]
        )
    if shared:
        rows.append(
            [f"mean score ({len(shared)} games)", *(f"{m.mean_score(shared):.3f}" for m in methods)]
        )
    counts = [sorted({len(runs) for runs in each.games.values()}) for each in methods]
    rows.append(["seeds", *(" to ".join(map(str, dict.fromkeys([n[0], n[-1]]))) for n in counts)])
    lengths = [sorted({run.steps for run in each.runs}) for each in methods]
    rows.append(
        ["steps", *(" to ".join(dict.fromkeys([f"{n[0]:,}", f"{n[-1]:,}"])) for n in lengths)]
    )
    rows.append(["from", *(", ".join(sorted({run.basis for run in m.runs})) for m in methods)])
    return rows


def as_markdown(rows: Rows) -> str:
    cells = [
        [re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(c.split())) for c in row] for row in rows
    ]
    cells.insert(1, ["---", *["--:"] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(row)} |\n" for row in cells)


def as_csv(methods: list[Method]) -> str:
    """A row for each method and game, in full precision."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        ["method", "game", "seeds", "return_mean", "return_std", "score_mean", "score_std"]
    )
    for method in methods:
        name = re.sub(r"^(?=[=+\-@\t\r])", "'", method.name)  # Or a spreadsheet would run it.
        for game, runs in method.games.items():
            numbers = (*_moments(method.returns(game)), *_moments(method.scores(game)))
            writer.writerow([name, game, len(runs), *numbers])
    return text.getvalue()


def as_latex(rows: Rows) -> str:
    tables = []
    for first in range(1, len(rows[0]), _ACROSS):
        part = [
            [_escaped(cell) for cell in (row[0], *row[first : first + _ACROSS])] for row in rows
        ]
        head, *body = (" & ".join(row) + r" \\" for row in part)
        games = sum(
            not row[0].startswith(("mean score", "seeds", "steps", "from")) for row in rows[1:]
        )
        columns = r">{\raggedleft\arraybackslash}p{0.17\linewidth}" * (len(part[0]) - 1)
        lines = [rf"\begin{{tabular}}{{l{columns}}}", r"\toprule", head, r"\midrule", *body[:games]]
        tables.append(
            "\n".join([*lines, r"\midrule", *body[games:], r"\bottomrule", r"\end{tabular}"])
        )
    return "% Needs \\usepackage{array, booktabs}.\n" + "\n\n".join(tables) + "\n"


def _moments(values: Sequence[float]) -> tuple[float, float | None]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _spread(values: Sequence[float]) -> str:
    mean, deviation = _moments(values)
    return f"{mean:.2f}" + ("" if deviation is None else f" ± {deviation:.2f}")


def _escaped(text: str) -> str:
    """pdfLaTeX stops at a letter that its fonts lack, so one beyond Latin-1 goes by its number."""
    return "".join(
        _LATEX.get(c, c)
        if c in _LATEX or " " <= c <= "~" or (c <= "ÿ" and c.isalpha() and c not in "ÐðÞþ")
        else f"U+{ord(c):04X}"
        for c in unicodedata.normalize("NFC", " ".join(text.split()))
    )
