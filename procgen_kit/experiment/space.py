"""The values that an experiment leaves open, for a sweep to fill in: `lr: {loguniform: [a, b]}`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold_case

LISTS, RANGES = ("grid_search", "choice"), ("uniform", "loguniform", "randint")


class SearchSpace(NamedTuple):
    kind: str
    values: list[Any]
    """Those to choose among, or a range's two ends."""


def is_sweep(document: Document) -> bool:
    return document.section("sweep").data is not None or any(_found(document.data, ()))


def search_spaces(document: Document) -> dict[str, SearchSpace]:
    """By dotted key."""
    space = {}
    for keys, kind, values in _found(document.data, ()):
        if fix := _fault(kind, values):
            raise InputError(f"{document.where(*keys)}: {kind} takes {fix}, not {values!r:.60}.")
        space[".".join(keys)] = SearchSpace(kind, values)
    return space


def _found(data: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    entries = (
        data.items()
        if isinstance(data, dict)
        else enumerate(data)
        if isinstance(data, list)
        else ()
    )
    for key, value in entries:
        if keys and len(data) == 1 and fold_case(key) in LISTS + RANGES:
            yield keys, fold_case(key), value
        else:
            yield from _found(value, (*keys, str(key)))


def _fault(kind: str, values: Any) -> str | None:
    if kind in LISTS:
        return None if isinstance(values, list) and values else "a list of values, such as [1, 2]"
    kinds = (int,) if kind == "randint" else (int, float)
    if not (isinstance(values, list) and [type(each) in kinds for each in values] == [True] * 2):
        return f"two {'whole ' * (kind == 'randint')}numbers: [least, most]"
    if not (0 if kind == "loguniform" else -math.inf) < values[0] < values[1] < math.inf:
        return "[least, most] in that order" + ", both above 0" * (kind == "loguniform")
    return None
