"""Read one experiment from a YAML file, and apply `--set` overrides to it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.parser import parse_yaml, read_yaml, refuse_repeats
from evaluator.documents.settings import fold_case
from procgen_kit.experiment.experiment import TopLevelSettings
from procgen_kit.experiment.legacy import is_from_2020

_LAYOUT = "`my-experiment:` and, indented beneath it, `run:`, `stop:` and `config:`"


class ExperimentFile(NamedTuple):
    path: Path
    name: str
    document: Document
    """The experiment's settings, parsed but not yet validated."""


def read_experiment(path: Path, name: str | None = None) -> ExperimentFile:
    """Read an experiment. `name` selects one of several, or renames the file's only experiment."""
    file = read_yaml(path, allow_repeats=True)
    if not isinstance(file.data, dict) or not file.data:
        raise InputError(f"{path}:1: no experiment found. Write {_LAYOUT}.")
    entries = {str(key): file.section(key) for key in file.data if not str(key).startswith(".")}
    for key, entry in entries.items():
        if fold_case(key) in TopLevelSettings.key_names():
            raise InputError(f"{entry.origin}: {key!r} needs a name above it. Write {_LAYOUT}.")
    # If any entry has a `run` key, the entries without one only hold YAML anchors.
    entries = {key: entry for key, entry in entries.items() if entry.section("run").data} or entries
    if len(entries) != 1 and name not in entries:
        raise InputError(
            f"{path}: {len(entries)} experiments found ({', '.join(entries)}). Pick one with "
            "--experiment-name, or, if an entry only holds YAML anchors, start its name with a dot."
        )
    chosen = name if name in entries else next(iter(entries))
    name = chosen if name is None else name
    if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,79}", name):
        raise InputError(
            f"{file.where(chosen)}: the experiment name {name!r} is not a valid folder name. "
            "Use up to 80 characters, with no slash and no dot at the start."
        )
    document = entries[chosen] if is_from_2020(entries[chosen]) else refuse_repeats(entries[chosen])
    return ExperimentFile(path, name, document)


def with_overrides(document: Document, overrides: Iterable[str]) -> Document:
    """Return `document` with each `dotted.key=value` override applied. Values are YAML."""
    for override in overrides:
        place = f"--set {override}"
        path, equals, value = override.partition("=")
        keys = path.strip().split(".")
        if not equals or not all(keys):
            raise InputError(f"{place}: write KEY=VALUE, as in --set config.lr=1e-4.")
        document = document.replacing(keys, parse_yaml(value, place).data, place)
        # Drop the file's schedule for this key, which would take precedence over the override.
        schedule = [*keys[:-1], f"{keys[-1]}_schedule"]
        given = document.section(*schedule)
        if len(keys) == 2 and given.data and not given.origin.startswith("--set "):
            document = document.replacing(schedule, None, place)
    return document
