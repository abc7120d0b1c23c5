"""Read one experiment from a YAML file, and apply `--set` overrides to it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.parser import parse_yaml, read_yaml, refuse_repeats
from evaluator.documents.settings import fold_case
from evaluator.documents.text import display_path
from evaluator.rules.manifest import MANIFEST, read_manifest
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


def experiment_path(given: str | os.PathLike[str] | None, submission: Path) -> Path:
    """Find the experiment's file. A relative path is tried here, then in the submission."""
    if given := given or os.environ.get("EXPERIMENT"):
        inside = submission / given
        return display_path(inside) if inside.exists() and not Path(given).exists() else Path(given)
    return manifests_experiment(submission)


def manifests_experiment(submission: Path) -> Path:
    path = submission / read_manifest(display_path(submission)).experiment
    if not path.is_file():
        raise InputError(
            f"{display_path(submission / MANIFEST)}: experiment is {str(display_path(path))!r}, "
            "and there is no such file. Name one from experiments/."
        )
    return display_path(path)


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """Convert dotted keys and Python values to the form that `--set` takes."""
    if not isinstance(values, Mapping):
        raise InputError(
            f'overrides should be a dict, such as {{"config.lr": 1e-4}}, not {values!r:.60}.'
        )

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return [
        f"{key}={json.dumps(value, default=plain, ensure_ascii=False)}"
        for key, value in values.items()
    ]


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
