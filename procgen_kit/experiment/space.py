"""Find an experiment's hyperparameter search spaces, such as `lr: {loguniform: [a, b]}`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold_case

DISCRETE_KINDS = ("grid_search", "choice")
RANGES = ("uniform", "loguniform", "randint")


class SearchSpace(NamedTuple):
    kind: str
    values: list[Any]
    """The values to choose from, or the lower and upper bounds of a range."""


def is_sweep(document: Document) -> bool:
    return document.section("sweep").data is not None or any(_find_spaces(document.data, ()))


def is_search_space(value: Any) -> bool:
    return isinstance(value, dict) and [fold_case(k) in DISCRETE_KINDS + RANGES for k in value] == [
        True
    ]


def search_spaces(document: Document) -> dict[str, SearchSpace]:
    """Return the validated search spaces in `document`, keyed by dotted path (`config.lr`)."""
    space = {}
    for keys, kind, values in _find_spaces(document.data, ()):
        if hint := _expected_if_invalid(kind, values):
            raise InputError(f"{document.where(*keys)}: {kind} takes {hint}, not {values!r:.60}.")
        space[".".join(keys)] = SearchSpace(kind, values)
    return space


def _find_spaces(data: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    if not isinstance(data, dict | list):
        return
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if keys and is_search_space(data):
            yield keys, fold_case(key), value
        else:
            yield from _find_spaces(value, (*keys, str(key)))


def _expected_if_invalid(kind: str, values: Any) -> str | None:
    if kind in DISCRETE_KINDS:
        return None if isinstance(values, list) and values else "a list of values, such as [1, 2]"
    types = (int,) if kind == "randint" else (int, float)
    if not (isinstance(values, list) and [type(each) in types for each in values] == [True] * 2):
        return "two whole numbers: [min, max]" if kind == "randint" else "two numbers: [min, max]"
    if not (0 if kind == "loguniform" else -math.inf) < values[0] < values[1] < math.inf:
        return "[min, max] in that order" + (", both above 0" if kind == "loguniform" else "")
    return None
