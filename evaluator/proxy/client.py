"""What an agent under the judge uses: Gymnasium envs, and the terms and budget of its phase.

It needs NumPy, Gymnasium, pydantic and PyYAML, and no learning library.
"""

from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from evaluator.games.interface import FRAME_SHAPE, NUM_ACTIONS, Budget, BudgetSpent, RuleBroken
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import MessageKind
from evaluator.proxy.remote import RemoteGames, RemoteSource
from evaluator.proxy.terms import Terms

__all__ = ["BudgetSpent", "RuleBroken", "budget", "make", "make_vec", "terms"]

Frames = NDArray[np.uint8]


def terms() -> Terms:
    """The phase, the game with its `score_range`, a seed for the agent, and the limits."""
    with closing(RemoteSource()) as source:
        return source.terms


def budget() -> Budget:
    """The steps and seconds that are left, to all of the agent's processes together."""
    with closing(RemoteSource()) as source:
        return source.budget()


def make_vec(num_envs: int, slots: int | None = None, **wishes: Any) -> "VectorEnv":
    """`num_envs` games. In rollout, `slots` declares how many will be opened in all."""
    return VectorEnv(num_envs, slots, wishes)


def make(api: str = "gymnasium", slots: int | None = None, **wishes: Any) -> "Env | OldEnv":
    """One game, with Gymnasium's API, or with `api="gym"` the old one of four values."""
    if api not in ("gymnasium", "gym"):
        raise ValueError(f"api should be 'gymnasium' or 'gym', not {api!r}.")
    env = Env(VectorEnv(1, slots, wishes))
    return OldEnv(env) if api == "gym" else env


class VectorEnv(gymnasium.vector.VectorEnv[Frames, Any, Any]):
    """An ended episode restarts within the step. There is no final frame, so no `final_obs`."""

    def __init__(self, num_envs: int, slots: int | None, wishes: dict[str, Any]) -> None:
        self.closed = True  # Gymnasium closes what it collects, even if opening it failed.
        self._source = RemoteSource(slots=slots)
        settings = GameSettings(**self._source.terms.game.model_dump() | wishes)
        games = self._source.open(settings, num_envs)
        assert isinstance(games, RemoteGames)
        self._games, self.num_envs, self.closed = games, num_envs, False
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.single_action_space = gymnasium.spaces.Discrete(NUM_ACTIONS)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def live(self) -> NDArray[np.bool_]:
        """Which envs' episodes still count. A rollout is over when none does."""
        return self._games.live.copy()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Frames, dict[str, Any]]:
        return self._games.reset().copy(), {}

    def step(self, actions: ArrayLike) -> tuple[Frames, Any, Any, Any, dict[str, Any]]:
        frames, rewards, ends = self._games.step(actions)
        self._source.take_episodes()
        return frames.copy(), rewards, ends, np.zeros(self.num_envs, bool), {}

    def get_state(self) -> None:
        """The engine has this, but under the judge it breaks a rule."""
        self._games.connection.ask(MessageKind.GET_STATE)

    def set_state(self, state: Any) -> None:
        """The engine has this, but under the judge it breaks a rule."""
        self._games.connection.ask(MessageKind.SET_STATE)

    def close_extras(self, **kwargs: Any) -> None:
        self._source.close()


class Env(gymnasium.Env[Frames, int]):
    """The frame that comes with `terminated` opens the next episode; `reset` gives it again."""

    def __init__(self, batch: VectorEnv) -> None:
        self._batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space

    @property
    def live(self) -> bool:
        return bool(self._batch.live[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Frames, Any]:
        super().reset(seed=seed)
        return self._batch.reset()[0][0], {}

    def step(self, action: int) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        frames, rewards, ends, _, info = self._batch.step([action])
        return frames[0], rewards.item(), ends.item(), False, info

    def close(self) -> None:
        self._batch.close()


class OldEnv(gymnasium.Wrapper[Frames, int, Frames, int]):
    """`reset` gives a frame, and `step` four values."""

    @property
    def live(self) -> bool:
        return bool(self.env.get_wrapper_attr("live"))

    def reset(self) -> Frames:  # type: ignore[override]
        return self.env.reset()[0]

    def step(self, action: int) -> tuple[Any, ...]:
        frame, reward, ended, _, info = self.env.step(action)
        return frame, reward, ended, info
