"""Adapters that run single-env `gym` and Gymnasium wrappers in a Python loop (the slower path)."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
import tree
from numpy.typing import NDArray

from evaluator.documents.errors import InputError
from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS, RuleBroken
from evaluator.games.library import import_quietly
from procgen_kit.experiment.listed import ENV_CONFIG_PARAMETER
from procgen_kit.plugins.source import takes_any_keyword
from procgen_kit.sampling.batched import Actions, BatchedEnv, Observations, Transition, layers_of
from procgen_kit.sampling.env_seeds import next_seed, seed_generators
from procgen_kit.sampling.games import in_env_creator, open_games, standalone_source

_SEED_REFUSED = (
    "a wrapper's reset(seed=...) cannot choose the levels of a run. Leave the seed out, and use "
    "config.seed, env_config.num_levels or a level_sampler."
)

Frame = NDArray[np.uint8]
Wrapper = partial[Any]
"""A wrapper's class, with its options bound."""


class ProcgenEnv(gymnasium.Env[Frame, int]):
    """A single Procgen env with the Gymnasium API.

    There is no terminal frame: the frame returned with `terminated` is the next episode's first,
    and `reset` returns it again. In a run, the experiment's seed chooses the levels. Outside one,
    `reset` works at any time, and `reset(seed=n)` starts the sequence of levels given by `n`.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._games = open_games(config, count=1)
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(NUM_ACTIONS)
        self._in_run = in_env_creator()
        self._mid_episode = self._has_stepped = False
        seed_generators(self)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            warnings.warn(f"reset() has no options, so it ignores {list(options)}.", stacklevel=2)
        if self._mid_episode and seed is None and not self._in_run:
            seed = int(self.np_random.integers(2**31))
        if seed is not None and not self._in_run:
            self._games.close()
            self._mid_episode = False
            self._games = standalone_source(seed).open(self._games.settings, 1)
        elif seed is not None and self._has_stepped:
            raise InputError(_SEED_REFUSED)
        return self._games.reset()[0].copy(), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        frames, rewards, ends = self._games.step([action])
        self._mid_episode, self._has_stepped = not ends.item(), True
        return frames[0].copy(), rewards.item(), ends.item(), False, {}


class OneEnv(gymnasium.Env[Any, int]):
    """Adapts a `BatchedEnv` of size 1 to the Gymnasium API. It resets as `ProcgenEnv` does."""

    def __init__(self, env: BatchedEnv) -> None:
        self.env = env
        self.observation_space: Any = env.observation_space
        self.action_space = gymnasium.spaces.Discrete(int(env.action_space.n))
        self._latest: Observations = None
        self._mid_episode = self._has_stepped = False
        seed_generators(self)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._latest is None:
            self._latest = self.env.reset()
        elif self._mid_episode:
            raise RuleBroken(
                "a wrapper ended an episode before the game did, which the rules forbid. "
                "Remove that wrapper, which may be a time limit."
            )
        elif seed is not None and self._has_stepped:
            raise InputError(_SEED_REFUSED)
        return self._observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._latest, rewards, ends = self.env.step(np.array([action], np.int64))
        self._mid_episode, self._has_stepped = not ends.item(), True
        return self._observation(), rewards.item(), ends.item(), False, {}

    def _observation(self) -> Any:
        return tree.map_structure(lambda array: array[0].copy(), self._latest)


class EnvLoop(BatchedEnv):
    """Presents single envs as one `BatchedEnv`. Their `step` may return four values or five."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = envs
        self.num_envs = len(envs)
        self.observation_space = convert_space(gymnasium, envs[0].observation_space)
        self.action_space = gymnasium.spaces.Discrete(envs[0].action_space.n)
        default = self.idle_action if self.action_space.n == NUM_ACTIONS else None
        self.idle_action = getattr(envs[0], "idle_action", default)
        self._seeds = [next_seed() if _reset_takes_seed(env) else None for env in envs]

    def wrapped_envs(self) -> list[Any]:
        return list(self.envs)

    def reset(self) -> Observations:
        return _stack(self.observation_space, list(map(_reset, self.envs, self._seeds)))

    def step(self, actions: Actions) -> Transition:
        observations = []
        rewards, ends = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        for i, (env, action) in enumerate(zip(self.envs, actions.tolist(), strict=True)):
            observation, rewards[i], *done_flags, _ = env.step(action)
            ends[i] = any(done_flags)
            observations.append(_reset(env) if ends[i] else observation)
        return _stack(self.observation_space, observations), rewards, ends


def _stack(space: gymnasium.Space[Any], observations: list[Any]) -> Observations:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _stack(part, [o[key] for o in observations]) for key, part in space.items()}
    return np.stack(observations)


def _reset_takes_seed(env: Any) -> bool:
    """Whether a seed can pass through every wrapper. In the old `gym` API, `reset` took none."""
    for layer in takewhile(lambda each: not isinstance(each, BatchedEnv), layers_of(env)):
        parameters = inspect.signature(layer.reset).parameters
        if "seed" not in parameters and not takes_any_keyword(layer.reset):
            return False
    return True


def _reset(env: Any, seed: int | None = None) -> Any:
    match env.reset() if seed is None else env.reset(seed=seed):
        case tuple((observation, dict())):
            return observation
        case observation:
            return observation


def convert_space(library: Any, space: Any) -> Any:
    """Convert `space` to `library`'s class: `gym` and `gymnasium` reject each other's spaces."""
    match type(space).__name__:
        case "Box":
            return library.spaces.Box(space.low, space.high, dtype=space.dtype.type)
        case "Discrete":
            return library.spaces.Discrete(int(space.n))
        case "Dict":
            parts = {key: convert_space(library, part) for key, part in space.spaces.items()}
            return library.spaces.Dict(parts)
    raise InputError(f"an observation space must be a Box, Discrete or Dict of them, not {space}.")


def is_batched(wrapper: Wrapper) -> bool:
    return isinstance(wrapper.func, type) and issubclass(wrapper.func, BatchedEnv)


def apply_wrapper(env: BatchedEnv, wrapper: Wrapper, config: dict[str, Any]) -> BatchedEnv:
    """Wrap `env` in `wrapper`. If `wrapper` is a single-env wrapper, `env.num_envs` must be 1."""
    if ENV_CONFIG_PARAMETER in inspect.signature(wrapper.func).parameters:
        wrapper = partial(wrapper, **{ENV_CONFIG_PARAMETER: config})
    if is_batched(wrapper):
        return wrapper(env)
    inner: Any
    if not (isinstance(wrapper.func, type) and issubclass(wrapper.func, gymnasium.Env)):
        inner = _gym_env(env, old_api=_takes_old_api(wrapper, env))
    elif isinstance(env, EnvLoop) and isinstance(env.envs[0], gymnasium.Env):
        inner = env.envs[0]  # Wrap directly, so that adjacent Gymnasium wrappers share `info`.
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
            self.observation_space = convert_space(gym, env.observation_space)
            self.action_space = convert_space(gym, env.action_space)
            seed_generators(self)

        def reset(self, **kwargs: Any) -> Any:
            observation, info = self.env.reset(**kwargs)
            return observation if old_api else (observation, info)

        def step(self, action: int) -> tuple[Any, ...]:
            *outcome, truncated, info = self.env.step(action)
            return (*outcome, info) if old_api else (*outcome, truncated, info)

    return GymEnv()


def _takes_old_api(wrapper: Wrapper, env: BatchedEnv) -> bool:
    """Whether `wrapper` expects four values from `step` (gym before 0.26) rather than five.
    Wrappers do not declare this, so try it on a dummy env, which uses none of the step budget."""
    try:
        with redirect_stdout(None):
            probe = wrapper(_gym_env(_DummyEnv(env), old_api=True))
            probe.reset()
            probe.step(0)
    except Exception as error:  # Any other error is a bug in the wrapper, and will recur later.
        return "values to unpack" not in str(error)
    return True


class _DummyEnv(BatchedEnv):
    def __init__(self, env: BatchedEnv) -> None:
        self.num_envs = 1
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self) -> Observations:
        return gymnasium.vector.utils.create_empty_array(self.observation_space)

    def step(self, actions: Actions) -> Transition:
        return self.reset(), np.zeros(1, np.float32), np.zeros(1, bool)
