"""One game at a time, for plain `gym` and Gymnasium wrappers: the slower path."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import tree
from numpy.typing import NDArray

from evaluator.documents.errors import InputError
from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS, RuleBroken
from evaluator.games.library import import_quietly
from procgen_kit.experiment.listed import GIVEN_BY_KIT
from procgen_kit.sampling.batched import Actions, BatchedEnv, Observations, Transition
from procgen_kit.sampling.games import open_games

Frame = NDArray[np.uint8]


class ProcgenEnv(gymnasium.Env[Frame, int]):
    """One game, with Gymnasium's API.

    The engine shows no final frame: the one that comes with `terminated` opens the next episode,
    and `reset` returns it again. Levels follow from the experiment's seed, not from `reset`'s.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._games = open_games(config, count=1)
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(NUM_ACTIONS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        return self._games.reset()[0].copy(), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        frames, rewards, ends = self._games.step([action])
        return frames[0].copy(), rewards.item(), ends.item(), False, {}


class OneEnv(gymnasium.Env[Any, int]):
    """A batch of one, for a Gymnasium wrapper to go around. It ends and resets as `ProcgenEnv`."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env = env
        self.observation_space: Any = env.observation_space
        self.action_space = gymnasium.spaces.Discrete(int(env.action_space.n))
        self._latest: Observations = None
        self._under_way = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._latest is None:
            self._latest = self.env.reset()
        elif self._under_way:
            raise RuleBroken(
                "a wrapper ended an episode before the game did, which the rules forbid. "
                "Remove the one that does, such as a time limit."
            )
        return self._observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._latest, rewards, ends = self.env.step(np.array([action], np.int64))
        self._under_way = not ends.item()
        return self._observation(), rewards.item(), ends.item(), False, {}

    def _observation(self) -> Any:
        return tree.map_structure(lambda array: array[0].copy(), self._latest)


class EnvLoop(BatchedEnv):
    """One-env wrappers, of the old four-value API or the new, made to look like a batch."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = envs
        self.num_envs = len(envs)
        self.observation_space = space_of(gymnasium, envs[0].observation_space)
        self.action_space = gymnasium.spaces.Discrete(envs[0].action_space.n)
        usual = self.idle_action if self.action_space.n == NUM_ACTIONS else None
        self.idle_action = getattr(envs[0], "idle_action", usual)

    def reset(self) -> Observations:
        return _stack(self.observation_space, [_reset(env) for env in self.envs])

    def step(self, actions: NDArray[np.int64]) -> Transition:
        observations = []
        rewards, ends = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        for i, (env, action) in enumerate(zip(self.envs, actions.tolist(), strict=True)):
            observation, rewards[i], *over, _ = env.step(action)
            ends[i] = any(over)
            observations.append(_reset(env) if ends[i] else observation)
        return _stack(self.observation_space, observations), rewards, ends


def _stack(space: gymnasium.Space[Any], observations: list[Any]) -> Observations:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _stack(part, [o[key] for o in observations]) for key, part in space.items()}
    return np.stack(observations)


def _reset(env: Any) -> Any:
    match env.reset():
        case tuple((observation, dict())):
            return observation
        case observation:
            return observation


def space_of(library: Any, space: Any) -> Any:
    """`space` as `gym` or `gymnasium` has it. They share names, but refuse each other's classes."""
    match type(space).__name__:
        case "Box":
            return library.spaces.Box(space.low, space.high, dtype=space.dtype.type)
        case "Discrete":
            return library.spaces.Discrete(int(space.n))
        case "Dict":
            return library.spaces.Dict({k: space_of(library, v) for k, v in space.spaces.items()})
    raise InputError(f"an observation space is a Box, a Discrete or a Dict of them, not {space}.")


Wrapper = partial[Any]
"""A wrapper's class, with its options bound."""


def is_batched(wrapper: Wrapper) -> bool:
    return isinstance(wrapper.func, type) and issubclass(wrapper.func, BatchedEnv)


def apply_wrapper(env: BatchedEnv, wrapper: Wrapper, config: dict[str, Any]) -> BatchedEnv:
    """For a one-env wrapper, `env` must be a batch of one."""
    if GIVEN_BY_KIT in inspect.signature(wrapper.func).parameters:
        wrapper = partial(wrapper, **{GIVEN_BY_KIT: config})
    if is_batched(wrapper):
        return wrapper(env)
    inner: Any
    if not (isinstance(wrapper.func, type) and issubclass(wrapper.func, gymnasium.Env)):
        inner = _gym_env(env, old_api=_takes_old_api(wrapper, env))
    elif isinstance(env, EnvLoop) and isinstance(env.envs[0], gymnasium.Env):
        inner = env.envs[0]  # Side by side, Gymnasium's wrappers see each other's `info`.
    else:
        inner = OneEnv(env)
    outer = wrapper(inner)
    if not hasattr(outer, "idle_action"):
        outer.idle_action = env.idle_action if outer.action_space.n == env.action_space.n else None
    return EnvLoop([outer])


def _gym_env(env: BatchedEnv, old_api: bool) -> Any:
    gym = import_quietly("gym")

    class GymEnv(gym.Env):  # type: ignore[name-defined]
        def __init__(self) -> None:
            self.env = OneEnv(env)
            self.observation_space = space_of(gym, env.observation_space)
            self.action_space = space_of(gym, env.action_space)

        def reset(self, **how: Any) -> Any:
            observation, info = self.env.reset(**how)
            return observation if old_api else (observation, info)

        def step(self, action: int) -> tuple[Any, ...]:
            *outcome, truncated, info = self.env.step(action)
            return (*outcome, info) if old_api else (*outcome, truncated, info)

    return GymEnv()


def _takes_old_api(wrapper: Wrapper, env: BatchedEnv) -> bool:
    """`gym` went from four values a step to five in 0.26, and a wrapper does not say which it is
    for. So one is tried on a stand-in, which costs no step of a game."""
    try:
        with redirect_stdout(None):
            trial = wrapper(_gym_env(_StandIn(env), old_api=True))
            trial.reset()
            trial.step(0)
    except Exception as error:  # Any other is the wrapper's own, and will come again in earnest.
        return "values to unpack" not in str(error)
    return True


class _StandIn(BatchedEnv):
    def __init__(self, env: BatchedEnv) -> None:
        self.num_envs = 1
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self) -> Observations:
        return gymnasium.vector.utils.create_empty_array(self.observation_space)

    def step(self, actions: Actions) -> Transition:
        return self.reset(), np.zeros(1, np.float32), np.zeros(1, bool)
