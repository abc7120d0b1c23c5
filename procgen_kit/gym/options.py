"""Check the arguments of a Gymnasium env's constructor and of its `reset`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.games.interface import NUM_ACTIONS
from evaluator.games.settings import MAX_LEVELS, GameSettings


def game_settings(given: Mapping[str, Any]) -> GameSettings:
    """`game_of_id` comes from the env's registration, whose `env_name` a keyword can replace."""
    keys = dict(given)
    named = keys.pop("game_of_id", None)
    settings = Document(keys, "the env's settings").read_as(GameSettings)
    if named not in (None, settings.env_name):
        raise InputError(
            f"the env's id names {named}, but env_name is {settings.env_name}. Leave out env_name."
        )
    return settings


def check_render_mode(mode: str | None) -> None:
    if mode not in (None, "rgb_array"):
        raise InputError(f"render_mode should be None or 'rgb_array', not {mode!r}.")


def check_num_envs(count: Any) -> None:
    if not (isinstance(count, int | np.integer) and count >= 1):
        raise InputError(f"num_envs should be a whole number, 1 or more, not {count!r}.")


def autoreset_mode_of(given: AutoresetMode | str) -> AutoresetMode:
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        if given in (mode, mode.value):
            return mode
    raise InputError(f"autoreset_mode should be 'NextStep' or 'SameStep', not {given!r}.")


def check_reset_options(options: Mapping[str, Any], *known: str) -> None:
    for key in options.keys() - set(known):
        raise InputError(f"reset() has no option {key!r}. {suggestion(key, known)}")


def requested_levels(options: Mapping[str, Any], count: int, mode: str) -> list[int] | None:
    """Return the level that `options` asks of each of `count` envs, or None if it asks for none."""
    if (given := options.get("level_seed")) is None:
        return None
    if mode == "exploration":
        raise InputError("the exploration mode has one fixed level. Leave out level_seed.")
    levels = np.asarray(given)
    well_formed = levels.dtype.kind in "iu" and levels.shape in ((), (count,))
    if not (well_formed and levels.min() >= 0 and levels.max() < MAX_LEVELS):
        each = f", or {count} such numbers" if count > 1 else ""
        raise InputError(
            f"level_seed should be a whole number from 0 to {MAX_LEVELS - 1}{each}, "
            f"not {given!r:.60}."
        )
    return np.broadcast_to(levels, count).tolist()


def seeds_by_env(seed: Any, count: int) -> list[int | None] | None:
    """Return `seed` as a list if it has an entry for each env, or None if all envs share it."""
    is_list = isinstance(seed, list | tuple | np.ndarray)
    seeds = list(seed) if is_list else [seed] * count
    valid = (each is None or (isinstance(each, int | np.integer) and each >= 0) for each in seeds)
    if len(seeds) != count or not all(valid):
        raise InputError(
            f"seed should be a whole number, 0 or more, or a list of {count}, not {seed!r:.60}."
        )
    return seeds if is_list else None


def checked_actions(given: Any, count: int, num_actions: int = NUM_ACTIONS) -> Any:
    actions = np.asarray(given)
    well_formed = actions.dtype.kind in "iu" and actions.shape == (count,)
    if not (well_formed and actions.min() >= 0 and actions.max() < num_actions):
        raise InputError(
            f"step() takes one whole number from 0 to {num_actions - 1} for each env, and there "
            f"{'is 1' if count == 1 else f'are {count}'}. It was given {given!r:.60}."
        )
    return actions.astype(np.int64)
