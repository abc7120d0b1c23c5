"""Merge an experiment into the one that its `extends` key names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evaluator.documents.document import Document, Keys
from evaluator.documents.settings import fold_case
from procgen_kit.experiment.settings import ModelConfig
from procgen_kit.experiment.space import is_search_space


def extend(base: Document, own: Document) -> Document:
    """Return `base` with the keys of `own`. Mappings are merged, and other values replaced."""
    config = own.section("config")
    for key in map(fold_case, config.data if isinstance(config.data, dict) else ()):
        if config.section(key).data is None:
            continue
        base = base.without("config", f"{key}_schedule")  # It would take precedence over `key`.
        scheduled_key = key.removesuffix("_schedule")
        if scheduled_key != key and is_search_space(base.section("config", scheduled_key).data):
            base = base.without("config", scheduled_key)  # The schedule leaves nothing to search.
    merged = base
    for path, value in _changes(base, own, ()):
        merged = merged.replacing(path, value)
    return replace(merged, origin=own.origin, places={**base.places, **own.places})


def _changes(base: Document, own: Document, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    for key, value in own.section(*keys).data.items():
        path = (*keys, key)
        both_mappings = _is_mapping(value) and _is_mapping(base.section(*path).data)
        if both_mappings and not _is_for_another_plugin(base, own, path):
            yield from _changes(base, own, path)
        elif value or fold_case(key) != "config":  # An empty `config:` changes nothing.
            yield path, value


def _is_mapping(value: Any) -> bool:
    named = isinstance(value, dict) and value and all(isinstance(key, str) for key in value)
    return bool(named) and not is_search_space(value)


def _is_for_another_plugin(base: Document, own: Document, path: Keys) -> bool:
    """Whether the inherited mapping at `path` is meant for a plugin that `own` may not use."""
    if fold_case(path[-1]) == "custom_model_config":
        old, new = (each.section(*path[:-1], "custom_model").data for each in (base, own))
        return new is not None and fold_case(new) != fold_case(old or ModelConfig().custom_model)
    return fold_case(path[-1]) == "level_sampler"
