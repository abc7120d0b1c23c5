"""Read one experiment from a YAML file and any that it extends, and apply `--set` to it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.parser import parse_yaml, read_yaml, refuse_repeats
from evaluator.documents.settings import fold_case
from evaluator.documents.text import display_path
from evaluator.rules.manifest import MANIFEST, read_manifest
from evaluator.rules.rules import TRACKS
from procgen_kit.experiment.experiment import TopLevelSettings
from procgen_kit.experiment.extends import extend
from procgen_kit.experiment.legacy import is_from_2020

_LAYOUT = "`my-experiment:` and, indented beneath it, `run:` or `extends:`, `stop:` and `config:`"


class ExperimentFile(NamedTuple):
    path: Path
    name: str
    document: Document
    """The experiment's settings, parsed but not yet validated."""


def read_experiment(path: Path, name: str | None = None) -> ExperimentFile:
    """Read an experiment. `name` selects one of several, or renames the file's only experiment."""
    chain = _with_bases(path, name)
    document = chain[-1].document
    for each in reversed(chain[:-1]):
        document = extend(document, each.document.without("extends"))
    return chain[0]._replace(document=document)


def extended_files(path: Path) -> set[Path]:
    """Return the files that the experiment in `path` extends, directly or not."""
    return {base.path.resolve() for base in _with_bases(path, None)[1:]}


def _with_bases(path: Path, name: str | None) -> list[ExperimentFile]:
    chain = [_read_one_file(path, name)]
    while (extends := chain[-1].document.section("extends")).data is not None:
        folder = chain[-1].path.parent
        candidates = [folder / f"{extends.data}{suffix}" for suffix in ("", ".yaml")]
        if not (base := next(filter(os.path.isfile, candidates), None)):
            hint = suggestion(Path(str(extends.data)).name, (p.name for p in folder.glob("*.yaml")))
            raise InputError(
                f"{extends.origin}: no file {extends.data!r:.80} to extend. Its path starts from "
                f"the folder of this file. {hint}"
            )
        if any(base.samefile(each.path) for each in chain):
            raise InputError(f"{extends.origin}: {base} ends up extending itself. Remove this key.")
        chain.append(_read_one_file(base, None))
    return chain


def _read_one_file(path: Path, name: str | None) -> ExperimentFile:
    file = read_yaml(path, allow_repeats=True)
    if not isinstance(file.data, dict) or not file.data:
        raise InputError(f"{path}:1: no experiment found. Write {_LAYOUT}.")
    entries = {str(key): file.section(key) for key in file.data if not str(key).startswith(".")}
    for key, entry in entries.items():
        if fold_case(key) in (*TopLevelSettings.key_names(), "extends"):
            raise InputError(f"{entry.origin}: {key!r} needs a name above it. Write {_LAYOUT}.")
    # If any entry has a `run` or `extends` key, the entries without one only hold YAML anchors.
    entries = {
        key: entry
        for key, entry in entries.items()
        if entry.section("run").data or entry.section("extends").data
    } or entries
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


def experiment_path(
    given: str | os.PathLike[str] | None, submission: Path, track: str = TRACKS[0]
) -> Path:
    """Find the experiment's file. A relative path is tried here, then in the submission."""
    if given := given or os.environ.get("EXPERIMENT"):
        inside = submission / given
        return display_path(inside) if inside.exists() and not Path(given).exists() else Path(given)
    return manifests_experiment(submission, track)


def manifests_experiment(submission: Path, track: str) -> Path:
    path = submission / read_manifest(display_path(submission)).experiments[track]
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
