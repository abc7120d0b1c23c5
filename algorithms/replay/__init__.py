"""A replay buffer of whole batches, from which steps, transitions or sequences are drawn."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from numpy.typing import NDArray

from algorithms.replay.frames import distinct_planes, join_planes
from procgen_kit.learning.network import Columns
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.runs.checkpoints import StoredOnce


class StoredBatch(NamedTuple):
    data: StoredOnce
    """The `columns`, in which an image is the indices of its planes, and each image's `planes`."""
    time_steps: int
    nbytes: int
    continues: bool
    """Whether its envs go on from the previous batch's last step. After a resume they do not."""


class ReplayBuffer:
    """Keeps the latest batches in CPU memory, up to `capacity` steps and `max_gib`.

    As an attribute of a policy, it is saved beside the run's checkpoints, and survives a resume.
    Its rows are in the order of a batch's: by time, oldest first, and then by env.
    """

    def __init__(
        self, policy: BatchedPolicy, capacity: int | None = None, max_gib: float = 8.0
    ) -> None:
        self.policy = policy
        self.capacity = capacity or math.inf
        self.max_gib = max_gib
        self.num_envs = policy.settings.num_envs
        self.batches: list[StoredBatch] = []

    def __len__(self) -> int:
        return self.num_envs * sum(batch.time_steps for batch in self.batches)

    @property
    def gib(self) -> float:
        return sum(batch.nbytes for batch in self.batches) / 2**30

    def add(self, batch: Columns) -> None:
        """Copy in every column of a whole batch. Then evict the oldest batches that do not fit."""
        planes = {}

        def store(path: tuple[str, ...], column: Any) -> NDArray[Any]:
            column = torch.as_tensor(column).detach()
            if path[0] != "obs" or column.dim() < 4:
                return column.cpu().numpy().copy()
            planes[path], indices = distinct_planes(column)
            return indices

        columns = tree.map_structure_with_path(store, dict(batch))
        time_steps, extra_rows = divmod(len(columns["actions"]), self.num_envs)
        if extra_rows or "sequence_length" in batch:
            raise ValueError("a replay buffer takes a whole batch, not a minibatch or some rows.")
        data = {"columns": columns, "planes": planes}
        nbytes = sum(array.nbytes for array in tree.flatten(data))
        stored = StoredBatch(StoredOnce(data), time_steps, nbytes, self._continues(columns))
        self.batches.append(stored)
        while len(self.batches) > 1 and (len(self) > self.capacity or self.gib > self.max_gib):
            del self.batches[0]

    def clear(self) -> None:
        self.batches.clear()

    def sample(self, count: int, length: int = 1) -> Columns:
        """Draw `count` sequences of `length` steps, uniformly, as count × length rows.

        A sequence is consecutive steps of one env. It may pass the end of an episode.
        """
        return self.rows(self._draw(count, length).flatten()) | {"sequence_length": length}

    def sample_transitions(self, count: int) -> Columns:
        """Draw `count` steps. The column `next` holds all the columns of each following step."""
        rows = self._draw(count, 2)
        return self.rows(rows[:, 0]) | {"next": self.rows(rows[:, 1])}

    def rows(self, indices: Any) -> Columns:
        """Return the rows with these `indices`, as tensors on the policy's device."""
        indices = np.asarray(indices)
        starts = self.num_envs * np.cumsum([0, *(batch.time_steps for batch in self.batches)])
        owners = np.searchsorted(starts, indices, side="right") - 1
        parts = []
        for owner in np.unique(owners):
            positions = np.flatnonzero(owners == owner)
            data = self.batches[owner].data.value
            parts.append((positions, indices[positions] - starts[owner], data))
        newest = self.batches[-1].data.value

        def gather(path: tuple[str, ...], *columns: NDArray[Any]) -> torch.Tensor:
            result = None
            for column, (positions, rows, data) in zip(columns, parts, strict=True):
                values = (
                    data["planes"][path][column[rows]] if path in data["planes"] else column[rows]
                )
                if result is None:
                    result = np.empty((len(indices), *values.shape[1:]), values.dtype)
                result[positions] = values
            tensor = self.policy.network.load({"column": result})["column"]
            return join_planes(tensor) if path in newest["planes"] else tensor

        return tree.map_structure_with_path(gather, *(data["columns"] for *_, data in parts))

    def state_dict(self) -> dict[str, Any]:
        return {"num_envs": self.num_envs, "batches": [tuple(batch) for batch in self.batches]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep the batches that are still on disk. Their arrays are read when first needed."""
        if state["num_envs"] != self.num_envs and any(x[0].exists for x in state["batches"]):
            raise ValueError(
                f"the replay buffer holds batches of {state['num_envs']} envs, and the run now has "
                f"{self.num_envs}. Keep that number, or start a new run with --restore."
            )
        self.clear()
        after_gap = False
        for batch in map(StoredBatch._make, state["batches"]):
            if batch.data.exists:
                self.batches.append(batch._replace(continues=batch.continues and not after_gap))
            after_gap = not batch.data.exists

    def _continues(self, columns: Columns) -> bool:
        """Whether each env's first step in `columns` is the one after its last stored step."""
        if not self.batches:
            return False
        before = self.batches[-1].data.value["columns"]
        ends = before["terminateds"][-self.num_envs :]
        actions = np.where(ends, 0, before["actions"][-self.num_envs :])
        same_ends = np.array_equal(columns["episode_starts"][: self.num_envs], ends)
        return same_ends and np.array_equal(columns["prev_actions"][: self.num_envs], actions)

    def _draw(self, count: int, length: int) -> NDArray[np.int64]:
        """Return the rows of `count` sequences, [count, length]. None spans a gap in the play."""
        gaps = np.cumsum([not batch.continues for batch in self.batches], dtype=int)
        gaps_by_time = np.repeat(gaps, [batch.time_steps for batch in self.batches])
        last_gaps = gaps_by_time[length - 1 :]
        times = np.flatnonzero(gaps_by_time[: len(last_gaps)] == last_gaps)
        if not len(times):
            raise ValueError(
                f"the replay buffer has no {length} consecutive steps yet. Add more batches first."
            )
        first_times = times[torch.randint(len(times), (count, 1)).numpy()]
        envs = torch.randint(self.num_envs, (count, 1)).numpy()
        return (first_times + np.arange(length)) * self.num_envs + envs
