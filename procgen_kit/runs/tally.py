"""A run's counters. The kit keeps its own, since a resumed run restarts Tune's."""

import statistics
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from evaluator.games.interface import Episode, GameSource
from evaluator.rules.ranges import ScoreRange


class Tally:
    def __init__(
        self, source: GameSource, started: float, window: int, saved: dict[str, Any]
    ) -> None:
        """`started` is when the command began, by the wall clock, so that start-up counts."""
        self.iteration: int = saved.get("iteration", 0)
        self.episodes: int = saved.get("episodes", 0)
        self._steps_before: int = saved.get("steps", 0)
        self.recent = deque((Episode(*each) for each in saved.get("recent", ())), maxlen=window)
        self._source = source
        self._zero: float = time.monotonic() - (time.time() - started) - saved.get("seconds", 0.0)

    @property
    def steps(self) -> int:
        return self._steps_before + self._source.steps

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._zero

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(e.raw_return for e in self.recent) if self.recent else None

    def add(self, episodes: Sequence[Episode]) -> None:
        self.episodes += len(episodes)
        self.recent.extend(episodes)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "iteration": self.iteration,
            "episodes": self.episodes,
            "recent": [(each.slot, each.raw_return, each.steps) for each in self.recent],
        }


def summarise(episodes: Iterable[Episode], score_range: ScoreRange) -> dict[str, float | None]:
    """Episodes under Tune's usual names. All are None until one has ended."""
    episodes = list(episodes)
    returns = [episode.raw_return for episode in episodes]
    mean = statistics.fmean(returns) if returns else None
    return {
        "episode_reward_mean": mean,
        "episode_reward_min": min(returns, default=None),
        "episode_reward_max": max(returns, default=None),
        "episode_len_mean": statistics.fmean(e.steps for e in episodes) if episodes else None,
        "score": None if mean is None else score_range.score(mean),
    }
