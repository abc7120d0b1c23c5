"""The look that all the tables share."""

from datetime import timedelta

from rich import box
from rich.table import Table

_WORDS = ("phase", "stopped by", "verdict")


def words_table(*headings: str) -> Table:
    return Table(
        *headings, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
    )


def games_table(*headings: str) -> Table:
    """A column for the game, and one for each heading."""
    table = words_table("game")
    for heading in headings:
        table.add_column(heading, justify="left" if heading in _WORDS else "right")
    return table


def pluralise(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
