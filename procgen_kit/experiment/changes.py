"""Check which settings may change when training continues from a checkpoint."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tree

from evaluator.documents.document import Document, Keys
from evaluator.documents.errors import InputError
from procgen_kit.experiment.experiment import Experiment, check_experiment
from procgen_kit.plugins.catalogue import PluginRegistry

_MODEL_KEYS: list[Keys] = [
    ("config", "framework"),
    *(("config", "model", key) for key in ("custom_model", "custom_model_config")),
]
_FIXED_BY_CHECKPOINT: list[Keys] = [("run",), ("env",), *_MODEL_KEYS]
_FIXED_WITHIN_RUN: list[Keys] = [
    ("config", key) for key in ("env_config", "wrappers", "seed", "level_sampler")
]


def with_stored_initialisation(now: Experiment, before: dict[str, Any]) -> Experiment:
    """Keep a checkpoint's `zero_value_head`, which only says how its weights began."""
    stored = Document(before, "the earlier run").section("config", "model", "custom_model_config")
    options = Document(now.config.model.custom_model_config, now.name)
    for path, _ in tree.flatten_with_path(options.data):
        if path[-1] == "zero_value_head":
            keys = [str(key) for key in path]
            options = options.replacing(keys, bool(stored.section(*keys).data))
    model = now.config.model.model_copy(update={"custom_model_config": options.data})
    return now.with_config({"model": model})


def allowed_changes(
    before: dict[str, Any],
    now: Experiment,
    document: Document,
    registry: PluginRegistry,
    same_run: bool,
) -> list[str]:
    """Describe each setting that differs from `before`. Raise if one of them must not change."""
    fixed = _FIXED_BY_CHECKPOINT + [("config", key) for key in now.config.FIXED_ON_RESUME]
    fixed += _FIXED_WITHIN_RUN if same_run else []
    flag = "--resume" if same_run else "--restore"
    refusal = f"{flag} cannot apply. Restore the old value, or start a new run without {flag}."
    return _changes(before, now, document, registry, fixed, refusal)


def check_same_model(
    before: dict[str, Any], now: Experiment, document: Document, registry: PluginRegistry
) -> None:
    """Fine-tuning loads only the weights, so everything but the model may differ from `before`."""
    refusal = "--fine-tune cannot apply. Give this experiment the checkpoint's model keys."
    _changes(before, now, document, registry, _MODEL_KEYS, refusal)


def _changes(
    before: dict[str, Any],
    now: Experiment,
    document: Document,
    registry: PluginRegistry,
    fixed: list[Keys],
    refusal: str,
) -> list[str]:
    with suppress(InputError):  # Fill in the defaults of keys added since the checkpoint was saved.
        earlier = Document(before, "the earlier run")
        checked = check_experiment(now.name, earlier, registry, stored=True)
        before = with_stored_initialisation(checked, before).resolved()
    allowed, refused = [], []
    for keys, old, new in differences(before, now.resolved()):
        key = ".".join(keys)
        if any(keys[: len(prefix)] == prefix for prefix in fixed):
            refused.append(
                f"{document.where(*keys)}: {key} was {old!r} and is now {new!r}, which {refusal}"
            )
        else:
            allowed.append(f"{key}: {old!r} -> {new!r}")
    if refused:
        raise InputError("\n".join(refused))
    return allowed


def differences(old: Any, new: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any, Any]]:
    """Yield the key path, the old value and the new value of each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), (*keys, key))
    elif old != new:
        yield keys, old, new
