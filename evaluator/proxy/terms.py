"""The settings of an env server's phase, and the record that the server reports to the judge."""

from typing import Literal

from pydantic import ConfigDict

from evaluator.documents.settings import Settings
from evaluator.games.settings import GameSettings


class Terms(Settings):
    """The settings and limits of one phase (training or rollout) that the agent may see."""

    model_config = ConfigDict(
        extra="ignore"
    )  # A newer server may send fields that are unknown here.

    phase: Literal["train", "rollout"]
    game: GameSettings
    seed: int
    """A seed for the agent's random number generators. It does not determine the levels."""
    steps: int | None
    episodes: int | None
    seconds: float
    grace_seconds: float
    max_envs: int


class Account(Settings):
    """The server's record of a phase so far."""

    steps: int = 0
    seconds: float = 0.0
    """Time since the phase began. In rollout, time spent in the server is subtracted."""
    episodes: int = 0
    returns: tuple[float, ...] = ()
    """The returns of the scored episodes in rollout, or of the last 100 episodes in training."""
    ended_by: Literal["steps", "time", "episodes"] | None = None
    violation: str | None = None
    ignored: tuple[str, ...] = ()
    """The game settings that the agent requested and the server ignored."""
    engine_sha256: str = ""
