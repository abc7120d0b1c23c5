"""Find settings that are valid, but will not do what they seem to: as notes, or as mistakes."""

import ast
import inspect
import math
from collections.abc import Iterator
from contextlib import suppress

from evaluator.documents.document import Document
from procgen_kit.experiment.settings import AlgorithmSettings, misspelt_game_key
from procgen_kit.plugins.source import takes_any_keyword

# Options of OpenAI's engine that the kit sets by itself.
_ENGINE_OPTIONS = ("rand_seed", "num_threads", "render_mode", "num_envs", "debug_mode")


def setting_notes(
    config: Document, settings: AlgorithmSettings, limit: float | None
) -> Iterator[str]:
    """`limit` is the end of the run, in the unit that `schedule_by` names."""
    for key in settings.env_config.own_options:
        if key in _ENGINE_OPTIONS:
            yield (
                f"{config.where('env_config', key)}: {key!r} goes to your env, not the game. The "
                f"kit itself sets the engine's {key}."
            )
    yield from _overridden_by_schedules(config, settings)
    fields = type(settings).model_fields
    for key, why in settings.unused_keys().items():
        if getattr(settings, key) != fields[key].default:
            yield f"{config.where(key)}: {key} has no effect, because {why}."
    game = settings.env_config
    if game.distribution_mode == "exploration" and (game.num_levels or game.start_level):
        yield (
            f"{config.where('env_config')}: num_levels and start_level have no effect, because "
            "the exploration mode has one fixed level."
        )
    if limit and (end := zero_lr_time(settings)) is not None and end < limit:
        yield (
            f"{config.where('lr_schedule')}: lr_schedule is 0 from {end:,.12g} on, but the run's "
            f"limit is {limit:,.12g}. Nothing is learnt in between."
        )


def setting_mistakes(
    config: Document, settings: AlgorithmSettings, model: type, env_declares_options: bool
) -> Iterator[str]:
    """Describe each setting with which a run would train something else than was meant."""
    # An env that declares no options accepts any key, so `num_level: 200` would be ignored.
    for key in () if env_declares_options else settings.env_config.own_options:
        if intended := misspelt_game_key(key):
            yield (
                f"{config.where('env_config', key)}: the game has no option {key!r}. Did you mean "
                f"{intended!r}? If the option is your env's, declare it with @takes."
            )
    yield from _likely_fractions(config, settings)
    yield from _unused_model_options(config, settings, model)


def _unused_model_options(
    config: Document, settings: AlgorithmSettings, model: type
) -> Iterator[str]:
    """Name each option that a model neither takes as a keyword nor can read from its config."""
    if takes_any_keyword(model) or reads_config(model):
        return
    parameters = inspect.signature(model).parameters
    for key in settings.model.custom_model_config:
        if key not in parameters:
            place = config.where("model", "custom_model_config", key)
            yield f"{place}: {model.__name__} does not take the option {key}. Remove or correct it."


def reads_config(model: type) -> bool:
    """Whether a model's source names the key of `model_config` that holds all its options."""
    own = (each for each in model.__mro__ if not each.__module__.startswith(("ray.", "torch.")))
    for module in filter(None, map(inspect.getmodule, own)):
        with suppress(OSError, TypeError):  # A built-in module has no source.
            nodes = ast.walk(ast.parse(inspect.getsource(module)))
            constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
            if constants & {"custom_options", "custom_model_config"}:
                return True
    return False


def schedule_ends(settings: AlgorithmSettings) -> Iterator[tuple[str, float]]:
    """Yield each schedule's key, and the time of its last point."""
    for key, points in settings:
        if key.endswith("_schedule") and isinstance(points, tuple):
            yield key, points[-1][0]


def zero_lr_time(settings: AlgorithmSettings) -> float | None:
    """Return the time from which `lr_schedule` stays at 0, or None if it never does."""
    # A subclass may give the key another type, as ports from 2020 do.
    points = settings.lr_schedule if isinstance(settings.lr_schedule, tuple) else ()
    last_positive = max((time for time, rate in points if rate), default=math.inf)
    return next((time for time, _ in points if time > last_positive), None)


def _likely_fractions(config: Document, settings: AlgorithmSettings) -> Iterator[str]:
    for key, end in schedule_ends(settings):
        if 0 < end <= 1 and settings.schedule_by != "budget":
            yield (
                f"{config.where(key)}: {key} ends at {end:g} {settings.schedule_by}. If its times "
                "are fractions of the run, set `schedule_by: budget`, and otherwise lengthen it."
            )


def _overridden_by_schedules(config: Document, settings: AlgorithmSettings) -> Iterator[str]:
    for key in settings.key_names():
        if config.section(key).data is not None and config.section(f"{key}_schedule").data:
            places = config.where(key), config.where(f"{key}_schedule")
            files = {place.rpartition(":")[0] for place in places}
            # A value from an extended file is not a mistake, and applies if the schedule is unset.
            if len(files) == 1 or any(place.startswith("--set ") for place in places):
                yield f"{places[0]}: {key} has no effect when {key}_schedule is set. Remove one."
