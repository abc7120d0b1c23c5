"""Count the actions already taken on an identical observation, so that a rollout can avoid them.

A policy without memory that returns to an observation is likely to act as it did before, and so to
walk into the same wall or round the same loop until the episode times out.
"""

import numpy as np
import tree
from numpy.typing import NDArray

from procgen_kit.sampling.batched import Actions, Observations


class RepeatCounter:
    """For each env's current episode, how often each action was taken on each observation."""

    def __init__(self, num_envs: int, num_actions: int) -> None:
        self._episodes: list[dict[int, NDArray[np.float32]]] = [{} for _ in range(num_envs)]
        self._num_actions = num_actions
        self._current: list[NDArray[np.float32]] = []

    def look_up(
        self, slots: NDArray[np.intp], observations: Observations, episode_starts: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Return the counts [len(slots), A]. The other arguments have one row for each slot."""
        parts = tree.flatten(observations)
        self._current = []
        for row, slot in enumerate(slots):
            if episode_starts[row]:
                self._episodes[slot].clear()
            key = hash(tuple(part[row].tobytes() for part in parts))
            zeros = np.zeros(self._num_actions, np.float32)
            self._current.append(self._episodes[slot].setdefault(key, zeros))
        return np.stack(self._current)

    def add(self, actions: Actions) -> None:
        """Count the actions that were taken on the observations of the last `look_up`."""
        for counts, action in zip(self._current, actions, strict=True):
            counts[action] += 1
