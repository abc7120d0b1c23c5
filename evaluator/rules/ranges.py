"""The 16 games, and the ranges that normalise each game's return to a score."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Returns = TypeVar("Returns", float, "NDArray[np.float64]")


@dataclass(frozen=True)
class ScoreRange:
    return_min: float
    """The lowest possible episode return."""
    return_blind: float
    """The mean return of an agent that is trained without seeing the frames."""
    return_max: float

    @property
    def width(self) -> float:
        return self.return_max - self.return_blind

    def score(self, mean_return: Returns) -> Returns:
        """Normalise a return: 0 for a blind agent and 1 for a perfect one. Not clipped."""
        return (mean_return - self.return_blind) / self.width


# From Cobbe et al. (2020), except the easy-mode blind returns of jumper and leaper. The paper
# gives 3 for both, and this table uses the 2020 competition's values.
_RANGES = {  # min, easy blind, easy max, hard blind, hard max
    "bigfish": (0, 1, 40, 0, 40),
    "bossfight": (0, 0.5, 13, 0.5, 13),
    "caveflyer": (0, 3.5, 12, 2, 13.4),
    "chaser": (0, 0.5, 13, 0.5, 14.2),
    "climber": (0, 2, 12.6, 1, 12.6),
    "coinrun": (0, 5, 10, 5, 10),
    "dodgeball": (0, 1.5, 19, 1.5, 19),
    "fruitbot": (-12, -1.5, 32.4, -0.5, 27.2),
    "heist": (0, 3.5, 10, 2, 10),
    "jumper": (0, 1, 10, 1, 10),
    "leaper": (0, 1.5, 10, 1.5, 10),
    "maze": (0, 5, 10, 4, 10),
    "miner": (0, 1.5, 13, 1.5, 20),
    "ninja": (0, 3.5, 10, 2, 10),
    "plunder": (0, 4.5, 30, 3, 30),
    "starpilot": (0, 2.5, 64, 1.5, 35),
}

GAMES = tuple(_RANGES)


def score_range(game: str, mode: str = "easy") -> ScoreRange:
    """Return a game's range. Only easy and hard have published ranges; other modes use hard's."""
    minimum, easy_blind, easy_max, hard_blind, hard_max = map(float, _RANGES[game])
    if mode == "easy":
        return ScoreRange(minimum, easy_blind, easy_max)
    return ScoreRange(minimum, hard_blind, hard_max)


def longest_episode(game: str) -> int:
    """Return the game's maximum episode length, in steps."""
    exceptions = {"bigfish": 6000, "bossfight": 4000, "plunder": 4000, "leaper": 500, "maze": 500}
    return exceptions.get(game, 1000)
