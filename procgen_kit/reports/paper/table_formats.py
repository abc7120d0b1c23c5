"""Write a table as Markdown, LaTeX or CSV, so that users' text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Rows = list[list[str]]
_LATEX_COLUMNS = 4  # The methods in each LaTeX table of returns, so that the table fits a page.
_LATEX_ROWS = 40  # Likewise the rows in each LaTeX table that has a row for each method.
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
    "*": "{*}",
    "±": r"$\pm$",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"  # The letters that LaTeX has a command for.
_LATEX_PACKAGES = "% Needs \\usepackage{array, booktabs}.\n"


class Table(NamedTuple):
    header: list[str]
    groups: list[Rows]
    """The body. Rules separate the groups of rows."""
    footnotes: Sequence[str] = ()
    text_columns: int = 1

    @property
    def rows(self) -> Rows:
        return [row for group in self.groups for row in group]


def as_markdown(table: Table) -> str:
    cells = [[_escape_markdown(cell) for cell in row] for row in [table.header, *table.rows]]
    numeric = len(table.header) - table.text_columns
    cells.insert(1, ["---"] * table.text_columns + ["--:"] * numeric)
    text = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    return text + "".join(f"\n{_escape_markdown(note)}\n" for note in table.footnotes)


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    for row in rows:
        # A leading quote stops a spreadsheet from running a name as a formula.
        writer.writerow(
            re.sub(r"^(?=[=+\-@\t\r])", "'", c) if isinstance(c, str) else c for c in row
        )
    return text.getvalue()


def as_wide_latex(table: Table) -> str:
    """Return LaTeX for a table with a column for each method, split into several if it is wide."""
    parts = []
    for first in range(1, len(table.header), _LATEX_COLUMNS):
        kept = slice(first, first + _LATEX_COLUMNS)
        header = [table.header[0], *table.header[kept]]
        groups = [[[row[0], *row[kept]] for row in group] for group in table.groups]
        columns = "l" + r">{\raggedleft\arraybackslash}p{0.15\linewidth}" * (len(header) - 1)
        parts.append(_tabular(columns, list(map(_escape_latex, header)), groups))
    return _latex_file(parts, table.footnotes)


def as_long_latex(table: Table) -> str:
    """Return LaTeX for a table with a row for each game and method, split if it is long."""
    pages: list[list[Rows]] = [[]]
    for group in table.groups:
        for start in range(0, len(group), _LATEX_ROWS):
            rows = group[start : start + _LATEX_ROWS]
            if sum(map(len, pages[-1])) + len(rows) > _LATEX_ROWS:
                pages.append([])
            pages[-1].append([rows[0], *(["", *row[1:]] for row in rows[1:])])
    columns = r"l>{\raggedright\arraybackslash}p{0.18\linewidth}" + "r" * (len(table.header) - 2)
    header = [_stacked(cell) for cell in table.header]
    return _latex_file([_tabular(columns, header, page) for page in pages], table.footnotes)


def _stacked(heading: str) -> str:
    """Put a heading's last word on a line of its own, to keep its column narrow."""
    first, _, last = _escape_latex(heading).rpartition(" ")
    return rf"\shortstack[r]{{{first}\\{last}}}" if first else last


def _tabular(columns: str, header: list[str], groups: list[Rows]) -> str:
    lines = [rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}", r"\toprule", " & ".join(header) + r" \\"]
    for index, group in enumerate(groups):
        if index in (0, len(groups) - 1):
            lines.append(r"\midrule")
        elif len(group) > 1:
            lines.append(r"\addlinespace[2pt]")
        lines += [" & ".join(map(_latex_cell, row)) + r" \\" for row in group]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _latex_file(tabulars: list[str], footnotes: Sequence[str]) -> str:
    parts = [f"\\noindent\n{each}" for each in tabulars]
    if footnotes:
        parts.append("\\smallskip\\noindent\n" + "\n".join(map(_escape_latex, footnotes)))
    body = "\n\n".join(parts)
    return f"{_LATEX_PACKAGES}{{\\footnotesize\\setlength{{\\tabcolsep}}{{3pt}}\n{body}\n\\par}}\n"


def _latex_cell(text: str) -> str:
    if re.fullmatch(r"-\d+\.\d+( ± \d+\.\d+)?", text):
        return "$-$" + _escape_latex(text[1:])
    return _escape_latex(text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _latex_character(c: str) -> str:
    """pdfLaTeX fails on characters that its fonts lack, so those become U+XXXX."""
    if c in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[c]
    if c in _GREEK:
        name = unicodedata.name(c).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.lower() if c.islower() else name.title()}$"
    if " " <= c <= "~" or (c <= "ÿ" and c.isalpha() and c not in "ÐðÞþ"):
        return c
    return f"U+{ord(c):04X}"
