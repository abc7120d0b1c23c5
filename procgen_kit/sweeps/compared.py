"""`sweep.compare`: named methods, each of which changes some of an experiment's keys."""

from collections.abc import Iterable, Iterator
from typing import Any

from evaluator.documents.document import Document, Keys
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold_case
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.settings import TEST_INTERVALS
from procgen_kit.experiment.space import is_search_space

METHOD = "sweep.compare"
"""The methods' names are a grid in the search space, under this key."""
_SHARED_KEYS = ("sweep", "config.env_config.env_name", "config.seed")


def with_method(document: Document, method: Document) -> Document:
    """Return `document` with the method's keys set, as `--set` would set them."""
    changes = list(_changes(method))
    for keys, _, place in changes:  # The experiment's schedule would take precedence over the key.
        if len(keys) == 2 and document.section(keys[0], f"{keys[1]}_schedule").data:
            document = document.replacing([keys[0], f"{keys[1]}_schedule"], None, place)
    for keys, value, place in changes:
        document = document.replacing(keys, value, place)
    return document


def check_method(method: Document, searched: Iterable[str]) -> None:
    for keys, value, place in _changes(method):
        key = ".".join(keys)
        if is_search_space(value):
            raise InputError(f"{place}: a method gives {key} one value. Add a method for each.")
        if any(_overlap(key, each) for each in _SHARED_KEYS):
            raise InputError(f"{place}: all methods share {key}. Set it outside sweep.compare.")
        if any(_overlap(key, each) for each in searched):
            raise InputError(f"{place}: {key} also has a search space. Remove one of the two.")


def check_comparable(
    methods: list[str], trials: list[Experiment], has_final_rollout: bool, where: str
) -> None:
    """`methods` names the method of each trial."""
    tested = {any(getattr(each.config, key) for key in TEST_INTERVALS) for each in trials}
    if len(tested) > 1 and not has_final_rollout:
        raise InputError(
            f"{where}: only some methods have tests on unseen levels, so test scores would be "
            "ranked with training scores. Test them all, or set sweep.episodes."
        )
    method_by_settings: dict[str, str] = {}
    for method, trial in zip(methods, trials, strict=True):
        other = method_by_settings.setdefault(repr(trial.resolved()), method)
        if other != method:
            raise InputError(
                f"{where}: {other} and {method} are the same experiment. A method keeps the file's "
                "values, so turn one off with null, as in config.level_sampler=null."
            )


def _changes(method: Document, prefix: Keys = ()) -> Iterator[tuple[Keys, Any, str]]:
    """Yield each value's key path and location. `config: {lr: 1}` is short for `config.lr: 1`."""
    for key, value in (method.data or {}).items():
        keys, section = (*prefix, *str(key).split(".")), method.section(key)
        is_nested = isinstance(value, dict) and value and not is_search_space(value)
        if is_nested and len(keys) == 1:
            yield from _changes(section, keys)
        else:
            yield keys, value, section.origin


def _overlap(first: str, second: str) -> bool:
    """Whether two dotted keys are the same, or one is inside the other."""
    pairs = zip(first.split("."), second.split("."), strict=False)
    return all(fold_case(a) == fold_case(b) for a, b in pairs)
