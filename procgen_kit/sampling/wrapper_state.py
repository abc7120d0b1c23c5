"""Save and load the state of an env's wrappers."""

import copy
from collections import defaultdict
from typing import Any

from evaluator.documents.errors import InputError
from procgen_kit.plugins.source import is_from_library
from procgen_kit.sampling.batched import BatchedEnv, layers_of
from procgen_kit.sampling.several_games import SeveralGames

WrapperStates = dict[str, list[Any]]
"""Lists of states, keyed by the wrapper's class name. With several games, by `game/class name`."""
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


def wrapper_states(env: BatchedEnv) -> WrapperStates:
    """Return the `state_dict()` of every stateful wrapper, grouped by class name."""
    return {name: [each.state_dict() for each in layers] for name, layers in _stateful(env).items()}


def load_wrapper_states(env: BatchedEnv, states: WrapperStates, runner: int = 0) -> None:
    """Restore this env runner's slice of `states`, cycling through them if there are too few."""
    for name, layers in _stateful(env).items():
        if not (saved := states.get(name)):
            print(f"Note: the checkpoint has no state for the wrapper {name}. It starts fresh.")
            continue
        for i, layer in enumerate(layers, runner * len(layers)):
            layer.load_state_dict(copy.deepcopy(saved[i % len(saved)]))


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


def own_wrappers(env: BatchedEnv) -> list[Any]:
    """Return one instance of each of the user's wrapper classes, unless the kit saves its state."""
    own = (layer for layer in layers_of(env) if not is_from_library(type(layer)))
    unknown = (layer for layer in own if not isinstance(_saver(layer), _RunningStatistics))
    return list({type(layer): layer for layer in unknown}.values())


def check_wrappers_can_load(env: BatchedEnv) -> None:
    for kind in {type(layer) for layer in layers_of(env)}:
        if hasattr(kind, "state_dict") and not hasattr(kind, "load_state_dict"):
            raise InputError(
                f"the wrapper {kind.__name__} has state_dict() but no load_state_dict(state), so "
                "its checkpoints could not be played. Add that method."
            )


def _stateful(env: BatchedEnv) -> dict[str, list[Any]]:
    prefixes = {
        id(layer): f"{game}/"
        for several in layers_of(env)
        if isinstance(several, SeveralGames)
        for game, part in several.by_game.items()
        for layer in layers_of(part)
    }
    by_name = defaultdict(list)
    for layer in layers_of(env):
        if (saver := _saver(layer)) is not None:
            by_name[prefixes.get(id(layer), "") + type(layer).__name__].append(saver)
    return by_name


def _saver(layer: Any) -> Any:
    if hasattr(type(layer), "state_dict"):  # Check the class: gym wrappers forward attributes.
        return layer
    adapter = _RunningStatistics(layer)
    return adapter if adapter.statistics else None
