"""Pick the experiment out of its YAML file, and apply `--set` to it."""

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

_SHAPE = "`my-experiment:` and, indented beneath it, `run:`, `stop:` and `config:`"


class ExperimentFile(NamedTuple):
    path: Path
    name: str
    document: Document
    """The experiment's settings, not yet checked."""


def read_experiment(path: Path, name: str | None = None) -> ExperimentFile:
    """`name` picks one of the file's experiments, or renames the only one."""
    file = read_yaml(path, allow_repeats=True)
    if not isinstance(file.data, dict) or not file.data:
        raise InputError(f"{path}:1: no experiment here. Write {_SHAPE}.")
    entries = {str(key): file.section(key) for key in file.data if not str(key).startswith(".")}
    for key, entry in entries.items():
        if fold_case(key) in TopLevelSettings.key_names():
            raise InputError(f"{entry.origin}: {key!r} is under no name. Write {_SHAPE}.")
    # An entry with no `run` beside one that has it is there to hold anchors.
    entries = {key: entry for key, entry in entries.items() if entry.section("run").data} or entries
    if len(entries) != 1 and name not in entries:
        raise InputError(
            f"{path}: {len(entries)} experiments here ({', '.join(entries)}). Pick one with "
            "--experiment-name, or start the name of one that only holds anchors with a dot."
        )
    chosen = name if name in entries else next(iter(entries))
    name = chosen if name is None else name
    if not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,79}", name):
        raise InputError(
            f"{file.where(chosen)}: the experiment's name, {name!r}, is to be a folder's. "
            "Use up to 80 characters, with no slash and no dot at the start."
        )
    document = entries[chosen]
    return ExperimentFile(
        path, name, document if is_from_2020(document) else refuse_repeats(document)
    )


def with_overrides(document: Document, overrides: Iterable[str]) -> Document:
    """Apply each `dotted.key=value`, whose value is read as YAML."""
    for override in overrides:
        place = f"--set {override}"
        path, equals, value = override.partition("=")
        keys = path.strip().split(".")
        if not equals or not all(keys):
            raise InputError(f"{place}: write KEY=VALUE, as in --set config.lr=1e-4.")
        document = document.replacing(keys, parse_yaml(value, place).data, place)
        schedule = [*keys[:-1], f"{keys[-1]}_schedule"]  # The file's would overrule the flag.
        given = document.section(*schedule)
        if len(keys) == 2 and given.data and not given.origin.startswith("--set "):
            document = document.replacing(schedule, None, place)
    return document
