"""The table style that all terminal reports share."""

from rich import box
from rich.table import Table

_TEXT_COLUMNS = ("phase", "stopped by", "verdict")


def text_table(*headings: str) -> Table:
    return Table(
        *headings, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
    )


def games_table(*headings: str) -> Table:
    """Return a table with a `game` column, then `headings`. Numeric columns are right-aligned."""
    table = text_table("game")
    for heading in headings:
        table.add_column(heading, justify="left" if heading in _TEXT_COLUMNS else "right")
    return table
