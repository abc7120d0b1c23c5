"""Decide which episodes of parallel envs count towards a rollout."""

import numpy as np

from evaluator.games.interface import episodes_per_slot
from evaluator.games.library import under_judge


class EpisodeQuota:
    """Counts the first `episodes` episodes to begin, so that every env is busy until the end.

    Whether an episode counts is settled before it is played. Counting the first to finish would
    favour short episodes. Under the judge, each env has a fixed share, which the env server sets.
    """

    def __init__(self, episodes: int, envs: int) -> None:
        shares = episodes_per_slot(episodes, envs)
        self.playing = shares > 0
        """Whether each env's current episode counts."""
        self._not_begun = episodes - int(self.playing.sum())
        self._shares_left = shares - 1 if under_judge() else np.full(envs, episodes)

    def end_episode(self, slot: int) -> None:
        """Record the end of an episode that counted."""
        self.playing[slot] = self._not_begun > 0 and self._shares_left[slot] > 0
        self._not_begun -= int(self.playing[slot])
        self._shares_left[slot] -= 1
