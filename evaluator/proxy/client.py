"""The API for an agent under the judge: Gymnasium envs, and the phase's settings and budget.

It needs NumPy, Gymnasium, pydantic and PyYAML, but no deep learning library.
"""

import warnings
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Space
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS, Budget, BudgetSpent, RuleBroken
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import MessageKind, Terms
from evaluator.proxy.remote import RemoteGames, RemoteSource

__all__ = ["BudgetSpent", "EpisodeStatistics", "RuleBroken", "budget", "make", "make_vec", "terms"]

Frames = NDArray[np.uint8]


def terms() -> Terms:
    """Return the phase, the game's settings and `score_range`, an agent seed, and the limits."""
    with closing(RemoteSource()) as source:
        return source.terms


def budget() -> Budget:
    """Return the remaining steps and seconds, which all of the agent's processes share."""
    with closing(RemoteSource()) as source:
        return source.budget()


def make_vec(num_envs: int, slots: int | None = None, **settings: Any) -> "VectorEnv":
    """Open `num_envs` envs. In rollout, `slots` may declare the total that the agent will open."""
    return VectorEnv(num_envs, slots, settings)


def make(api: str = "gymnasium", slots: int | None = None, **settings: Any) -> "Env | OldEnv":
    """Open one env with the Gymnasium API or, with `api="gym"`, the old four-value Gym API."""
    if api not in ("gymnasium", "gym"):
        raise ValueError(f"api should be 'gymnasium' or 'gym', not {api!r}.")
    env = Env(VectorEnv(1, slots, settings))
    return OldEnv(env) if api == "gym" else env


def vector_info(mask: NDArray[np.bool_], **values: Any) -> dict[str, Any]:
    """Gymnasium's layout: beside each key is `_key`, a mask of the envs that have a value."""
    return values | {f"_{key}": mask.copy() for key in values}


def set_spaces(
    envs: gymnasium.vector.VectorEnv[Any, Any, Any],
    observations: Space[Any] | None = None,
    actions: Space[Any] | None = None,
) -> None:
    """Set a vector env's four spaces from the spaces of one env, which default to a game's."""
    envs.single_observation_space = observations or Box(0, 255, FRAME_SHAPE, np.uint8)
    envs.single_action_space = actions or Discrete(NUM_ACTIONS)
    envs.observation_space = batch_space(envs.single_observation_space, envs.num_envs)
    envs.action_space = batch_space(envs.single_action_space, envs.num_envs)


class VectorEnv(gymnasium.vector.VectorEnv[Frames, Any, Any]):
    """A vector env with same-step autoreset. Procgen has no terminal frame, so no `final_obs`."""

    def __init__(self, num_envs: int, slots: int | None, settings: dict[str, Any]) -> None:
        self.closed = True  # Gymnasium's `__del__` calls `close`, even if `__init__` raised.
        self._source = RemoteSource(slots=slots)
        requested = GameSettings(**self._source.terms.game.model_dump() | settings)
        games = self._source.open(requested, num_envs)
        assert isinstance(games, RemoteGames)
        self._games, self.num_envs = games, num_envs
        self.closed = False
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        set_spaces(self)

    @property
    def live(self) -> NDArray[np.bool_]:
        """A mask of the envs whose episodes are still scored. Rollout ends when all are False."""
        return self._games.live.copy()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Frames, dict[str, Any]]:
        if seed is not None or options:
            why = "the judge chooses the levels, so reset's seed and options do not affect them."
            warnings.warn(why, stacklevel=2)
        if seed is not None:
            super().reset(seed=int(np.ravel(seed)[0]))
        return self._games.reset().copy(), {}

    def step(self, actions: ArrayLike) -> tuple[Frames, Any, Any, Any, dict[str, Any]]:
        frames, rewards, ends = self._games.step(actions)
        self._source.take_episodes()
        return frames.copy(), rewards, ends, np.zeros(self.num_envs, bool), {}

    def get_state(self) -> None:
        """Always raises `RuleBroken`: the rules forbid saving an env's state."""
        self._games.connection.ask(MessageKind.GET_STATE)

    def set_state(self, state: Any) -> None:
        """Always raises `RuleBroken`: the rules forbid loading an env's state."""
        self._games.connection.ask(MessageKind.SET_STATE)

    def close_extras(self, **kwargs: Any) -> None:
        self._source.close()


class EpisodeStatistics(gymnasium.vector.VectorWrapper):
    """Reports finished episodes in `info`, as Gymnasium's vector `RecordEpisodeStatistics` does.

    Gymnasium 1.2.2's wrapper assumes that the step after an episode's end only resets the env. Here
    it is the next episode's first, so that wrapper would lose the step and its reward.
    """

    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)

    @property
    def live(self) -> NDArray[np.bool_]:
        return self.unwrapped.live

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        frames, rewards, terminated, truncated, info = self.env.step(actions)
        self._returns += rewards
        self._lengths += 1
        if (ends := terminated | truncated).any():
            episodes = {"r": self._returns * ends, "l": self._lengths * ends}
            info = info | vector_info(ends, episode=episodes)
            self._returns[ends] = self._lengths[ends] = 0
        return frames, rewards, terminated, truncated, info


class Env(gymnasium.Env[Frames, int]):
    """One env. A terminal step returns the next episode's first frame, which `reset` repeats."""

    def __init__(self, batch: VectorEnv) -> None:
        self._batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space

    @property
    def live(self) -> bool:
        return bool(self._batch.live[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Frames, Any]:
        super().reset(seed=seed)
        return self._batch.reset(seed=seed, options=options)[0][0], {}

    def step(self, action: int) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        frames, rewards, ends, _, info = self._batch.step([action])
        return frames[0], rewards.item(), ends.item(), False, info

    def close(self) -> None:
        self._batch.close()


class OldEnv(gymnasium.Wrapper[Frames, int, Frames, int]):
    """The old Gym API: `reset` returns only a frame, and `step` returns four values."""

    @property
    def live(self) -> bool:
        return bool(self.env.get_wrapper_attr("live"))

    def reset(self) -> Frames:  # type: ignore[override]
        return self.env.reset()[0]

    def step(self, action: int) -> tuple[Any, ...]:
        frame, reward, ended, _, info = self.env.step(action)
        return frame, reward, ended, info
