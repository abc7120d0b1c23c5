"""Lists of plugins with options, such as `wrappers: [grey, frame_stack: {frames: 4}]`.

A listed plugin's options are its parameters after the first, validated by their type annotations.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import BeforeValidator, ConfigDict, PlainSerializer, PlainValidator, create_model

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from procgen_kit.experiment.options import Options
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind

ENV_CONFIG_PARAMETER = "env_config"
"""A wrapper parameter with this name is not an option: it receives the env creator's config."""


class Entry(NamedTuple):
    name: str
    options: dict[str, Any]


def _parse_entry(given: Any) -> Entry:
    match list(given.items()) if isinstance(given, dict) else given:
        case str(name):
            return Entry(name, {})
        case [(str(name), dict() | None as options)]:
            return Entry(name, options or {})
    raise ValueError(
        f"{given!r:.60} is not a valid list entry. Write `- name` or `- name: {{option: value}}`. "
        "Options on separate lines must be indented further than the name."
    )


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else () if given is None else given


_Entry = Annotated[
    Entry, PlainValidator(_parse_entry), PlainSerializer(lambda entry: {entry.name: entry.options})
]
Wrappers = Annotated[tuple[_Entry, ...], BeforeValidator(_as_list), PluginKind.WRAPPER]
Augmentations = Annotated[tuple[_Entry, ...], BeforeValidator(_as_list), PluginKind.AUGMENTATION]
AuxiliaryLossList = Annotated[
    tuple[_Entry, ...], BeforeValidator(_as_list), PluginKind.AUXILIARY_LOSS
]
RewardTransforms = Annotated[
    tuple[_Entry, ...], BeforeValidator(_as_list), PluginKind.REWARD_TRANSFORM
]


def _only_entry(given: Any) -> Any:
    if isinstance(given, list) and len(given) > 1:
        raise ValueError("an experiment has one level_sampler. Name only one.")
    return (given or [None])[0] if isinstance(given, list) else given


LevelSamplerEntry = Annotated[_Entry | None, BeforeValidator(_only_entry)]


def check_listed(
    entries: Iterable[Entry], kind: PluginKind, place: Document, registry: PluginRegistry
) -> Any:
    """Validate `entries`. Return them as plain data, with registered names and default options."""
    return [
        check_entry(entry, kind, place.section(str(i), entry.name), registry)
        for i, entry in enumerate(entries)
    ]


def check_entry(entry: Entry, kind: PluginKind, section: Document, registry: PluginRegistry) -> Any:
    try:
        name = registry.resolve(kind, entry.name)
    except InputError as problem:
        raise InputError(f"{section.origin}: {problem}") from None
    schema = _options_schema(registry.load(kind, name))
    checked = Document(entry.options, section.origin, section.places).read_as(schema)
    scalars = {k for k, v in checked if isinstance(v, bool | int | float | str | None)}
    omit = set(schema.model_fields) - checked.model_fields_set - scalars
    return {name: checked.model_dump(mode="json", exclude=omit)}


def load_listed(
    entries: Iterable[Entry], kind: PluginKind, registry: PluginRegistry
) -> list[functools.partial[Any]]:
    """Load each listed plugin, and bind its options with `functools.partial`."""
    plugins = [(registry.load(kind, name), options) for name, options in entries]
    return [
        functools.partial(plugin, **dict(_options_schema(plugin).model_validate(options)))
        for plugin, options in plugins
    ]


@functools.cache
def _options_schema(plugin: Any) -> type[Options]:
    function = plugin.__init__ if inspect.isclass(plugin) else plugin
    try:
        hints = get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # An annotation cannot be resolved at run time.
        hints = {}
    parameters = list(inspect.signature(plugin).parameters.values())[1:]
    fields: dict[str, Any] = {
        each.name: (hints.get(each.name, Any), ... if each.default is each.empty else each.default)
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and each.name != ENV_CONFIG_PARAMETER
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    config = ConfigDict(arbitrary_types_allowed=True, extra="allow" if takes_any else "forbid")
    return create_model("ListedOptions", __base__=Options, __cls_kwargs__=dict(config), **fields)
