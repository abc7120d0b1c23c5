"""Split a batch into per-episode trajectories, and apply reward transforms to them."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from procgen_kit.learning.columns import Columns, select_rows


@dataclass(frozen=True)
class Trajectory:
    """The steps of one episode within one batch. Index it by column, as `trajectory["rewards"]`.

    Each column is a view into the batch with the trajectory's length. There is no padding.
    """

    batch: Columns
    slot: int  # The index of the env that played the episode.
    steps: slice  # The trajectory's range on the batch's time axis.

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
        """Whether the episode continues in the next batch."""
        return not self["terminateds"][-1]


def split(batch: Columns) -> list[Trajectory]:
    """Split a [T, N] batch into trajectories, ordered by env and then by time."""
    result = []
    for slot, ends in enumerate(batch["terminateds"].T):
        edges = sorted({0, *(np.flatnonzero(ends) + 1).tolist(), len(ends)})
        result += [Trajectory(batch, slot, slice(*span)) for span in itertools.pairwise(edges)]
    return result


def transformed_rewards(batch: Columns, transform: partial[Any]) -> NDArray[np.float32]:
    """Apply `transform` to the batch's trajectories, and return the new rewards as [T, N]."""
    trajectories = split(batch)
    returned = transform(list(trajectories))
    pieces = [np.asarray(each) for each in (() if returned is None else returned)]
    shapes_match = [piece.shape for piece in pieces] == [(len(each),) for each in trajectories]
    if not (shapes_match and np.isfinite(np.concatenate(pieces)).all()):
        raise Failure(
            f"the reward transform {getattr(transform.func, '__name__', '')} should return one "
            "array for each trajectory, in the same order, with one finite reward for each step."
        )
    rewards = np.empty_like(batch["rewards"])
    for trajectory, piece in zip(trajectories, pieces, strict=True):
        rewards[trajectory.steps, trajectory.slot] = piece
    return rewards
