"""Put any listed wrapper around a batched env: a batched one, Gymnasium's, or `gym`'s."""

import inspect
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from evaluator.games.library import import_quietly
from procgen_kit.experiment.listed import GIVEN_BY_KIT
from procgen_kit.sampling.batched import Actions, BatchedEnv, Observations, Transition
from procgen_kit.sampling.single import EnvLoop, OneEnv, space_of

Wrapper = partial[Any]
"""A wrapper's class, with its options bound."""


def is_batched(wrapper: Wrapper) -> bool:
    return isinstance(wrapper.func, type) and issubclass(wrapper.func, BatchedEnv)


def wrapped(env: BatchedEnv, wrapper: Wrapper, config: dict[str, Any]) -> BatchedEnv:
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
