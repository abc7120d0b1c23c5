"""What the judge tells the server, what the server tells an agent, and what it reports back."""

from typing import Literal

from pydantic import ConfigDict

from evaluator.documents.settings import Settings
from evaluator.games.settings import GameSettings


class Terms(Settings):
    """One phase of one game, as the agent may know it."""

    model_config = ConfigDict(extra="ignore")  # A newer server may say more to an older client.

    phase: Literal["train", "rollout"]
    game: GameSettings
    seed: int
    """For the agent's own generators. The levels do not follow from it."""
    steps: int | None
    episodes: int | None
    seconds: float
    grace_seconds: float
    max_envs: int


class Account(Settings):
    """The server's record of a phase so far."""

    steps: int = 0
    seconds: float = 0.0
    """The agent's time: since the phase began, less the server's own time in rollout."""
    episodes: int = 0
    returns: tuple[float, ...] = ()
    """In rollout, those that count. In training, the last hundred."""
    ended_by: Literal["steps", "time", "episodes"] | None = None
    violation: str | None = None
    ignored: tuple[str, ...] = ()
    """Settings that the agent asked for and did not get."""
    engine_sha256: str = ""
