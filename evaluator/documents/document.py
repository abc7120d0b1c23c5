"""Parsed YAML or JSON that records where each key was set, so that errors can cite the line."""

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
_MAX_PROBLEMS = 50  # Finding each suggestion takes a millisecond.
S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Document:
    data: Any
    origin: str
    """The location of the whole document: `file` or `file:line`."""
    places: Mapping[Keys, str] = field(default_factory=dict)
    """The location (`file:line` or a command-line flag) of each case-folded key path."""
    repeats: tuple[str, ...] = ()
    """One message for each duplicate key whose earlier value was overridden."""

    def where(self, *keys: object) -> str:
        """Return the location of the key path `keys`, or of its nearest ancestor that has one."""
        path = tuple(map(fold_case, keys))
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.origin)

    def section(self, *keys: str) -> "Document":
        """Return the sub-document at the key path `keys`. Its data is None if there is none."""
        data = self.data
        for key in keys:
            entries = _entries(data) or {}
            data = entries.get(_matching_key(entries, key))
        prefix, depth = tuple(map(fold_case, keys)), len(keys)
        places = {path[depth:]: at for path, at in self.places.items() if path[:depth] == prefix}
        return Document(data, self.where(*keys), places, self.repeats)

    def replacing(self, keys: Sequence[str], value: Any, place: str | None = None) -> "Document":
        """Return a copy with `value` set at `keys`. `place`, if given, becomes its location."""
        root = parent = copy.deepcopy(self.data) or {}
        places = dict(self.places)
        path: Keys = ()
        for key in keys:
            parent_name = ".".join(path) or self.origin
            entries = _entries(parent)
            if entries is None:
                raise InputError(f"{place}: {parent_name} is a value, with no keys beneath it.")
            if isinstance(parent, list) and key not in entries:
                raise InputError(
                    f"{place}: {parent_name} is a list of {len(parent)}, with no entry {key!r}. "
                    "Name an entry by its index, counting from 0."
                )
            path = (*path, fold_case(key))
            index = int(key) if isinstance(parent, list) else _matching_key(parent, key)
            if len(path) == len(keys):
                parent[index] = value
            elif entries.get(_matching_key(entries, key)) is None:
                parent[index], places[path] = {}, place or self.where(*path)
            parent = parent[index]
        if place:
            places = {other: at for other, at in places.items() if other[: len(path)] != path}
            places[path] = place
        return Document(root, self.origin, places, self.repeats)

    def without(self, *keys: str) -> "Document":
        """Return a copy with the entry at the key path `keys` removed."""
        copied = replace(self, data=copy.deepcopy(self.data))
        if isinstance(parent := copied.section(*keys[:-1]).data, dict):
            parent.pop(_matching_key(parent, keys[-1]), None)
        return copied

    def read_as(self, settings_class: type[S]) -> S:
        """Validate the data as `settings_class`. Raises `InputError` with one line per problem."""
        try:
            return settings_class.model_validate(self.data)
        except ValidationError as invalid:
            by_path: dict[Keys, list[ErrorDetails]] = defaultdict(list)
            for error in invalid.errors():
                by_path[self._path_of(error)].append(error)
            # If a key takes a number or a list, report a list's bad entry and not "needs a number".
            for parent in {path[:-1] for path in by_path} & by_path.keys():
                if all(error["type"] in ("int_type", "float_type") for error in by_path[parent]):
                    del by_path[parent]
            lines = [
                f"{self.where(*path)}: {_error_message(settings_class, path, errors)}"
                for path, errors in list(by_path.items())[:_MAX_PROBLEMS]
            ]
            raise InputError("\n".join(lines)) from None

    def _path_of(self, error: ErrorDetails) -> Keys:
        """Return the error's key path, without the labels that pydantic adds for union members."""
        if error["type"] == "missing":
            return tuple(map(str, error["loc"]))
        data, path = self.data, []
        for key in error["loc"]:
            if isinstance(data, dict) and _matching_key(data, key) in data:
                data = data[_matching_key(data, key)]
            elif isinstance(data, list) and isinstance(key, int):
                data = data[key]
            elif isinstance(data, list) and str(key).startswith("tuple["):
                continue
            else:
                break
            path.append(str(key))
        return tuple(path)


def _entries(data: Any) -> dict[Any, Any] | None:
    """Return a dict's or list's entries by key ("0", "1"... for a list), or None for a scalar."""
    if isinstance(data, list):
        return {str(i): entry for i, entry in enumerate(data)}
    return data if isinstance(data, dict) else None


def _matching_key(mapping: dict[Any, Any], key: Any) -> Any:
    """Return the key of `mapping` that equals `key` ignoring case, or `key` if there is none."""
    matches = (other for other in mapping if fold_case(other) == fold_case(key))
    return key if key in mapping else next(matches, key)


def _error_message(settings_class: type[Settings], path: Keys, errors: list[ErrorDetails]) -> str:
    error, key = errors[0], ".".join(path)
    if error["type"] == "extra_forbidden":
        valid = _valid_keys(settings_class, path[:-1])
        return f"unknown key {path[-1]!r}. {suggestion(path[-1], valid) if valid else 'Remove it.'}"
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    expected = " or ".join(dict.fromkeys(map(_expectation, errors)))
    message = f"{key or 'this'} should {expected}, not {error['input']!r:.60}."
    if error["type"] in ("int_parsing", "float_parsing"):
        message += " Write a number as 1e6 or 1_000_000, with no unit."
    return message


def _expectation(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "contain `key: value` lines"
    if error["type"] in ("tuple_type", "list_type"):
        return "be a list, such as [a, b]"
    return re.sub(r"^.*?should |, (unable|got) .*", "", error["msg"])


def _valid_keys(settings_class: type[Settings], path: Keys) -> list[str]:
    for key in path:
        fields = settings_class.model_fields
        if key in fields and (nested := _settings_in(fields[key].annotation)):
            settings_class = nested
    return settings_class.key_names()


def _settings_in(annotation: Any) -> type[Settings] | None:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(_settings_in, get_args(annotation))), None)
