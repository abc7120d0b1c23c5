"""Data that remembers where each key came from, so that an error can point at it."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.settings import Settings, fold_case

Keys = tuple[str, ...]
S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Document:
    data: Any
    origin: str
    """Where the whole came from: `file`, or `file:line`."""
    places: Mapping[Keys, str] = field(default_factory=dict)
    """Where each path of folded keys came from: `file:line`, or a flag."""
    repeats: tuple[str, ...] = ()
    """For a reader that lets a repeated key's last value stand: where it did."""

    def where(self, *keys: object) -> str:
        """The place of the deepest of `keys` that has one."""
        path = tuple(map(fold_case, keys))
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.origin)

    def section(self, *keys: str) -> "Document":
        """The part beneath `keys`; its data is None if there is no such part."""
        data = self.data
        for key in keys:
            entries = _entries(data) or {}
            data = entries.get(_spelling(entries, key))
        prefix, depth = tuple(map(fold_case, keys)), len(keys)
        places = {path[depth:]: at for path, at in self.places.items() if path[:depth] == prefix}
        return Document(data, self.where(*keys), places, self.repeats)

    def replacing(self, keys: Sequence[str], value: Any, place: str | None = None) -> "Document":
        """A copy with `value` at `keys`, said to come from `place` if that is given."""
        root = parent = copy.deepcopy(self.data) or {}
        places = dict(self.places)
        path: Keys = ()
        for key in keys:
            above, entries = ".".join(path) or self.origin, _entries(parent)
            if entries is None:
                raise InputError(f"{place}: {above} is a value, with no keys beneath it.")
            if isinstance(parent, list) and key not in entries:
                raise InputError(
                    f"{place}: {above} is a list of {len(parent)}, with no entry {key!r}. "
                    "Name an entry by its place, counting from 0."
                )
            path = (*path, fold_case(key))
            slot = int(key) if isinstance(parent, list) else _spelling(parent, key)
            if len(path) == len(keys):
                parent[slot] = value
            elif entries.get(_spelling(entries, key)) is None:
                parent[slot], places[path] = {}, place or self.where(*path)
            parent = parent[slot]
        if place:
            places = {other: at for other, at in places.items() if other[: len(path)] != path}
            places[path] = place
        return Document(root, self.origin, places, self.repeats)

    def without(self, *keys: str) -> "Document":
        """A copy with nothing at `keys`."""
        copied = replace(self, data=copy.deepcopy(self.data))
        if isinstance(parent := copied.section(*keys[:-1]).data, dict):
            parent.pop(_spelling(parent, keys[-1]), None)
        return copied

    def read_as(self, kind: type[S]) -> S:
        """The data as `kind`, or an `InputError` with one line for each problem."""
        try:
            return kind.model_validate(self.data)
        except ValidationError as invalid:
            by_path: dict[Keys, list[ErrorDetails]] = defaultdict(list)
            for error in invalid.errors():
                by_path[self._path_of(error)].append(error)
            lines = [
                f"{self.where(*path)}: {_explain(kind, path, errors)}"
                for path, errors in by_path.items()
            ]
            raise InputError("\n".join(lines)) from None

    def _path_of(self, error: ErrorDetails) -> Keys:
        """The error's path in the data, less the names that pydantic gives to a union's arms."""
        path = tuple(map(str, error["loc"]))
        if error["type"] == "missing":
            return path
        data = self.data
        for depth, key in enumerate(error["loc"]):
            if isinstance(data, dict) and _spelling(data, key) in data:
                data = data[_spelling(data, key)]
            elif isinstance(data, list) and isinstance(key, int):
                data = data[key]
            else:
                return path[:depth]
        return path


def _entries(data: Any) -> dict[Any, Any] | None:
    """What lies beneath `data`, by key. A list's keys are "0", "1" and so on."""
    if isinstance(data, list):
        return {str(i): entry for i, entry in enumerate(data)}
    return data if isinstance(data, dict) else None


def _spelling(mapping: dict[Any, Any], key: Any) -> Any:
    """`key` as `mapping` spells it."""
    return (
        key if key in mapping else next((k for k in mapping if fold_case(k) == fold_case(key)), key)
    )


def _explain(kind: type[Settings], path: Keys, errors: list[ErrorDetails]) -> str:
    error, key = errors[0], ".".join(path)
    if error["type"] == "extra_forbidden":
        valid = _keys_beneath(kind, path[:-1])
        return f"unknown key {path[-1]!r}. {suggestion(path[-1], valid) if valid else 'Remove it.'}"
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    wanted = " or ".join(dict.fromkeys(map(_wanted, errors)))
    hint = " Write a number as 1e6 or 1_000_000." * (
        error["type"] in ("int_parsing", "float_parsing")
    )
    return f"{key or 'this'} should {wanted}, not {error['input']!r:.60}.{hint}"


def _wanted(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "hold `key: value` lines"
    if error["type"] in ("tuple_type", "list_type"):
        return "be a list, such as [a, b]"
    return re.sub(r"^.*?should |, (unable|got) .*", "", error["msg"])


def _keys_beneath(kind: type[Settings], path: Keys) -> list[str]:
    fields = kind.model_fields
    for key in path:
        if key in fields and (inner := _settings_in(fields[key].annotation)):
            kind, fields = inner, inner.model_fields
    return kind.key_names()


def _settings_in(annotation: Any) -> type[Settings] | None:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(_settings_in, get_args(annotation))), None)
