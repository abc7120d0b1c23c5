"""Save and load the state of an env's wrappers."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from evaluator.documents.errors import Failure, InputError
from procgen_kit.notes import note
from procgen_kit.plugins.attributes import AttributeSaver, not_saved, restore_attributes
from procgen_kit.plugins.side_effects import without_side_effects
from procgen_kit.plugins.source import is_from_library
from procgen_kit.sampling.batched import BatchedEnv, layers_of
from procgen_kit.sampling.episode_state import (
    AttributeRoles,
    MakeEnv,
    attribute_roles,
    count_entries,
)
from procgen_kit.sampling.several_games import SeveralGames

WrapperStates = dict[str, list[Any]]
"""Lists of states, keyed by the wrapper's class name. With several games, by `game/class name`.

The attributes that a wrapper's `state_dict` leaves out are under that key plus `.attributes`.
"""
_ATTRIBUTES = ".attributes"
_MOMENTS = ("mean", "var", "count")


class _RunningStatistics:
    """Gives a `state_dict` to a wrapper that keeps a `RunningMeanStd`, as the normalisers of
    Gymnasium, `gym` and Stable-Baselines3 do."""

    def __init__(self, wrapper: Any) -> None:
        self.statistics = {
            name: value
            for name, value in vars(wrapper).items()
            if type(value).__name__ == "RunningMeanStd" and set(_MOMENTS) <= vars(value).keys()
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {key: getattr(each, key) for key in _MOMENTS}
            for name, each in self.statistics.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, each in self.statistics.items():
            vars(each).update(state[name])


class WrapperSaver:
    def __init__(self, env: BatchedEnv, make_env: MakeEnv) -> None:
        """Call this before `env` is reset or loaded. `make_env` makes others with its wrappers."""
        self._env = env
        self._make_env = make_env
        self._roles: dict[str, AttributeRoles] | Failure | None = None
        self._savers = {
            name: [AttributeSaver(layer) for layer in layers]
            for name, layers in _layers_by_name(env).items()
            if not is_from_library(type(layers[0]))
        }

    def states(self) -> WrapperStates:
        """Return all that the wrappers carry from one episode to the next."""
        states = {}
        for name, layers in _layers_by_name(self._env).items():
            if _state_holder(layers[0]) is not None:
                states[name] = [_state_holder(layer).state_dict() for layer in layers]
        for name, savers in self._savers.items():
            states[name + _ATTRIBUTES] = [self._attributes(saver) for saver in savers]
        return states

    def _attributes(self, saver: AttributeSaver) -> dict[str, Any]:
        wrapper = saver.plugin
        saved: dict[str, Any] = {"envs": _count_envs(wrapper), "values": {}, "per_env": []}
        if self._roles is None:
            if not saver.left_out():
                return saved
            try:
                self._roles = without_side_effects(partial(attribute_roles, self._make_env))
            except Failure as error:
                self._roles = error
        if isinstance(self._roles, Failure):
            problem = (
                f"changes, but the kit could not try the wrappers on scripted envs ({self._roles})."
            )
            values = {name: not_saved(wrapper, name, problem) for name in saver.left_out()}
            return saved | {"values": values}
        roles = self._roles.get(type(wrapper).__name__, AttributeRoles(set(), set()))
        saver.ignored |= roles.per_episode
        unsaved = saver.unsaved()
        return saved | {"values": unsaved, "per_env": sorted(roles.per_env & unsaved.keys())}


def without_empty_attributes(states: WrapperStates) -> WrapperStates:
    return {
        name: saved
        for name, saved in states.items()
        if not name.endswith(_ATTRIBUTES) or any(each["values"] for each in saved)
    }


def load_wrapper_states(
    env: BatchedEnv, states: WrapperStates, training: bool, runner: int = 0
) -> None:
    """Restore this env runner's slice of `states`, cycling through them if there are too few.

    Outside `training`, normalisers keep the statistics that they are given.
    """
    for name, layers in _layers_by_name(env).items():
        own, attributes = states.get(name, []), states.get(name + _ATTRIBUTES, [])
        if _state_holder(layers[0]) is None:
            own = []
        elif not own:
            note(f"the checkpoint has no state for the wrapper {name}. It starts fresh.")
        for i, layer in enumerate(layers if own or attributes else (), runner * len(layers)):
            load = partial(_load, layer, own, attributes, i)
            load()
            if isinstance(layer, BatchedEnv):
                _call_after_reset(layer, load)
            if not training:
                _freeze_statistics(layer)


def _load(layer: Any, own: list[Any], attributes: list[Any], index: int) -> None:
    if own:
        _state_holder(layer).load_state_dict(copy.deepcopy(own[index % len(own)]))
    if attributes:
        saved = attributes[index % len(attributes)]
        before, now = saved["envs"], _count_envs(layer)
        restore_attributes(layer, saved["values"], (before, now))
        for name in saved["per_env"]:  # One that `step` creates had no shape to be fitted to.
            value: Any = vars(layer).get(name)
            if count_entries(value) == before != now:
                rows = [i % before for i in range(now)]
                is_list = isinstance(value, list)
                vars(layer)[name] = (
                    [copy.deepcopy(value[i]) for i in rows] if is_list else value[rows]
                )


def _call_after_reset(layer: BatchedEnv, load: Callable[[], None]) -> None:
    """A batched wrapper is reset only once, so its `reset` may be what initialises its state."""

    def reset() -> Any:
        del vars(layer)["reset"]
        observations = layer.reset()
        load()
        return observations

    vars(layer)["reset"] = reset


def _freeze_statistics(layer: Any) -> None:
    if hasattr(type(layer), "update_running_mean") or "update_running_mean" in vars(layer):
        layer.update_running_mean = False
    for statistics in _RunningStatistics(layer).statistics.values():  # `gym` has no such switch.
        statistics.update = lambda *arguments, **options: None


def _count_envs(layer: Any) -> int:
    return layer.num_envs if isinstance(layer, BatchedEnv) else 1


def states_for_games(states: WrapperStates, games: tuple[str, ...]) -> WrapperStates:
    """Key `states` for an env of `games`. A game that was not trained on gets the first game's."""
    by_class: dict[str, WrapperStates] = defaultdict(dict)
    for key, saved in states.items():
        game, _, name = key.rpartition("/")
        by_class[name][game] = saved
    return {
        f"{game}/{name}" if len(games) > 1 else name: saved.get(game) or next(iter(saved.values()))
        for name, saved in by_class.items()
        for game in games
    }


def check_wrappers_can_load(env: BatchedEnv) -> None:
    for kind in {type(layer) for layer in layers_of(env)}:
        if hasattr(kind, "state_dict") and not hasattr(kind, "load_state_dict"):
            raise InputError(
                f"the wrapper {kind.__name__} has state_dict() but no load_state_dict(state), so "
                "its checkpoints could not be played. Add that method."
            )


def _layers_by_name(env: BatchedEnv) -> dict[str, list[Any]]:
    prefixes = {
        id(layer): f"{game}/"
        for several in layers_of(env)
        if isinstance(several, SeveralGames)
        for game, part in several.by_game.items()
        for layer in layers_of(part)
    }
    by_name = defaultdict(list)
    for layer in layers_of(env):
        by_name[prefixes.get(id(layer), "") + type(layer).__name__].append(layer)
    return by_name


def _state_holder(layer: Any) -> Any:
    """Return the object that has the wrapper's `state_dict`, or None."""
    if hasattr(type(layer), "state_dict"):  # Check the class: gym wrappers forward attributes.
        return layer
    adapter = _RunningStatistics(layer)
    return adapter if adapter.statistics else None
