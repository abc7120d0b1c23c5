"""A batch as the episodes in it, for hooks that work out rewards from whole trajectories."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from procgen_kit.learning.network import Columns, select_rows


@dataclass(frozen=True)
class Trajectory:
    """The steps of one episode that lie in one batch. `trajectory["rewards"]` is a column of them.

    The columns are views of the batch, of the trajectory's own length: there is no padding.
    """

    batch: Columns
    slot: int
    """Which env played it."""
    steps: slice

    def __getitem__(self, column: str) -> Any:
        return select_rows(self.batch[column], (self.steps, self.slot))

    def __len__(self) -> int:
        return self.steps.stop - self.steps.start

    @property
    def cut_at_start(self) -> bool:
        """Whether the episode began in an earlier batch."""
        return not self["episode_starts"][0]

    @property
    def cut_at_end(self) -> bool:
        """Whether the episode goes on in the next batch."""
        return not self["terminateds"][-1]


def split(batch: Columns) -> list[Trajectory]:
    """Every step of a [T, N] batch, once: env by env, and in time order within each."""
    found = []
    for slot, ends in enumerate(batch["terminateds"].T):
        edges = sorted({0, *(np.flatnonzero(ends) + 1).tolist(), len(ends)})
        found += [Trajectory(batch, slot, slice(*span)) for span in itertools.pairwise(edges)]
    return found


def transformed_rewards(batch: Columns, transform: partial[Any]) -> NDArray[np.float32]:
    """[T, N]: what `transform` gives for the batch's trajectories, each back in its place."""
    trajectories = split(batch)
    given = transform(list(trajectories))
    pieces = [np.asarray(each) for each in (() if given is None else given)]
    fits = [piece.shape for piece in pieces] == [(len(each),) for each in trajectories]
    if not (fits and np.isfinite(np.concatenate(pieces)).all()):
        raise Failure(
            f"the reward transform {getattr(transform.func, '__name__', '')} should return one "
            "array for each trajectory, in their order, with one finite reward for each step."
        )
    rewards = np.empty_like(batch["rewards"])
    for trajectory, piece in zip(trajectories, pieces, strict=True):
        rewards[trajectory.steps, trajectory.slot] = piece
    return rewards
