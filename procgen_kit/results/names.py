"""What makes runs one method, and how methods are named, renamed and ordered."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evaluator.documents.errors import InputError

# Runs whose settings differ only in these keys belong to the same method.
_PER_RUN_KEYS = ("seed", "env_name", "num_cpus_for_main_process", "num_gpus", "private_range")


class MethodKey(NamedTuple):
    """Runs with equal keys are one method."""

    name: str
    mode: str
    levels: int
    origin: str
    """The experiment's settings, the folder of a sweep's trial, or an evaluation's `method`."""
    options: str = ""
    sweep: str = ""
    """The name of the sweep, if `name` is that of one of the methods that it compares."""
    all_games: tuple[str, ...] = ()
    weights_from: str = ""
    restored_from: str = ""
    code: str = ""
    """A digest of the code that trained the runs, if that was recorded."""
    max_steps: int | None = None
    max_batches: int | None = None


def settings_text(data: Any) -> str:
    """Return text that is equal for the settings of a method's runs.

    A null counts as absent, so that a release can add a key whose default is null.
    """
    if isinstance(data, dict):
        kept = (key for key in data if key not in _PER_RUN_KEYS and data[key] is not None)
        return repr(sorted((key, settings_text(data[key])) for key in kept))
    return repr(data)


def pretraining(weights_from: str | None, game: str) -> str:
    """Identify what a run was fine-tuned from: an experiment and a game, whatever the seed."""
    if not weights_from:
        return ""
    path = Path(weights_from)
    run = path.parents[1] if path.parent.name == "checkpoints" else path
    if not (match := re.fullmatch(r"([a-z+]+|\d+-games)-[\d-]+", run.name)):
        return weights_from
    return str(run.parent / ("the same game" if match[1] == game else match[1]))


def levels_text(levels: int) -> str:
    return {0: "all levels", 1: "1 level"}.get(levels, f"{levels:,} levels")


def steps_text(steps: int) -> str:
    return f"{steps / 1e6:g}M steps" if steps % 100_000 == 0 else f"{steps:,} steps"


def with_remarks(name: str, remarks: Sequence[str]) -> str:
    if not remarks:
        return name
    return f"{name} ({', '.join(remarks)})".replace("(judged) (", "(judged, ")


_DIFFERENCES: tuple[Callable[[MethodKey], str], ...] = (
    lambda key: levels_text(key.levels),
    lambda key: f"{len(key.all_games)} games in one agent" if key.all_games else "",
    lambda key: "fine-tuned" if key.weights_from else "",
    lambda key: "restored" if key.restored_from else "",
    lambda key: key.options,
    lambda key: f"up to {steps_text(key.max_steps)}" if key.max_steps else "",
    lambda key: f"up to {key.max_batches:,} batches" if key.max_batches else "",
)


def name_methods(keys: Collection[MethodKey]) -> tuple[dict[MethodKey, str], list[MethodKey]]:
    """Give each method a name that is unique in its mode. Also return those that need numbers."""
    names = {key: key.name for key in keys}
    for group in _clashes(names):
        if len({key.sweep for key in group}) > 1:
            names |= {key: f"{key.sweep}: {key.name}" for key in group if key.sweep}
    for group in _clashes(names):
        differences = [each for each in _DIFFERENCES if len(set(map(each, group))) > 1]
        for key in group:
            remarks = [text for each in differences if (text := each(key))]
            names[key] = with_remarks(names[key], remarks)
    for group in _clashes(names):
        if len({key.code for key in group}) > 1:
            for key in group:
                names[key] = with_remarks(names[key], [f"code {_short_digests(key.code)}"])
    numbered = []
    while groups := _clashes(names):
        for group in groups:
            names |= {key: f"{names[key]} #{number}" for number, key in enumerate(group, 1)}
            numbered += group
    return names, numbered


def _short_digests(code: str) -> str:
    return "+".join(each[:7] or "unknown" for each in code.split("+"))


def rename(names: dict[MethodKey, str], renames: Sequence[str]) -> dict[MethodKey, str]:
    """Apply each `OLD=NEW` in `renames`, in every mode."""
    known = list(dict.fromkeys(names.values()))
    new_names: dict[str, str] = {}
    for text in renames:
        # A trial's name, such as `lr=0.001`, has equals signs of its own, and so may the new name.
        old = max((name for name in known if text.startswith(f"{name}=")), key=len, default=None)
        if old is None:
            raise _name_error(f"--name {text}: expected OLD=NEW, where OLD is a method", known)
        if old in new_names:
            raise _name_error(f"--name: {old!r} is renamed twice", known)
        new_names[old] = text.removeprefix(f"{old}=").strip()
        if not new_names[old]:
            raise _name_error(f"--name {text}: the new name is empty", known)
    renamed = {key: new_names.get(name, name) for key, name in names.items()}
    if groups := _clashes(renamed):
        raise _name_error(f"--name: two methods would be named {renamed[groups[0][0]]!r}", known)
    return renamed


def check_order(order: Sequence[str], known: Collection[str]) -> None:
    for name, count in Counter(order).items():
        if name not in known:
            raise _name_error(f"--order: no method is named {name!r}", known)
        if count > 1:
            raise _name_error(f"--order: {name!r} is listed twice", known)


def _clashes(names: dict[MethodKey, str]) -> list[list[MethodKey]]:
    groups = defaultdict(list)
    for key, name in names.items():
        groups[key.mode, name].append(key)
    return [group for group in groups.values() if len(group) > 1]


def _name_error(problem: str, known: Collection[str]) -> InputError:
    return InputError("\n  ".join([f"{problem}. The methods are:", *known]))
