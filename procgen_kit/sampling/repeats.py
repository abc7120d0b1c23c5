"""Count the actions already taken on an identical observation, so that a rollout can avoid them.

A policy without memory that returns to an observation is likely to act as it did before, and so to
walk into the same wall or round the same loop until the episode times out.
"""

import numpy as np
import tree
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from procgen_kit.sampling.batched import Actions, Observations


class RepeatCounter:
    """For each env's current episode, how often each action was taken on each observation."""

    def __init__(self, num_envs: int, num_actions: int) -> None:
        # Counts are lists. As small arrays they would be scattered among the freed frames in
        # malloc's heap, and fragment it by gigabytes in a game with long episodes.
        self._episodes: list[dict[int, list[int]]] = [{} for _ in range(num_envs)]
        self._num_actions = num_actions
        self._current: list[list[int]] = []

    def look_up(
        self, slots: NDArray[np.intp], observations: Observations, episode_starts: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Return the counts [len(slots), A]. The other arguments have one row for each slot."""
        parts = [np.ascontiguousarray(x).reshape(len(x), -1) for x in tree.flatten(observations)]
        self._current = []
        for row, slot in enumerate(slots):
            if episode_starts[row]:
                self._episodes[slot].clear()
            key = hash(tuple(xxh3_64_intdigest(part[row].data) for part in parts))
            self._current.append(self._episodes[slot].setdefault(key, [0] * self._num_actions))
        return np.array(self._current, np.float32)

    def add(self, actions: Actions) -> None:
        """Count the actions that were taken on the observations of the last `look_up`."""
        for counts, action in zip(self._current, actions, strict=True):
            counts[action] += 1
