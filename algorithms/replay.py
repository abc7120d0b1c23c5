"""The last few batches, for PPG's auxiliary phase."""

from typing import Any

import torch
import tree

from algorithms.frame_store import FrameStore
from procgen_kit.learning.network import Columns

KEPT = ("prev_actions", "episode_starts", "state", "value_targets")


class Replay:
    def __init__(self) -> None:
        self.batches: list[Columns] = []
        self.stores: Any = None  # One for the observation, or for each part of a `Dict`.

    @property
    def nbytes(self) -> int:
        columns = sum(column.nbytes for column in tree.flatten(self.batches))
        return columns + sum(store.nbytes for store in tree.flatten(self.stores or []))

    def add(self, observations: Any, batch: Columns) -> None:
        """`observations` are the batch's own, as arrays on the host."""
        self.stores = self.stores or tree.map_structure(lambda _: FrameStore(), observations)
        numbers = tree.map_structure(FrameStore.add, self.stores, observations)
        device = batch["value_targets"].device
        self.batches.append(
            {name: batch[name].clone() for name in KEPT if name in batch}
            | {"obs": tree.map_structure(lambda n: torch.from_numpy(n).to(device), numbers)}
        )

    def table(self) -> Columns:
        """All of it as one long batch, with numbers in place of the observations."""
        return tree.map_structure(lambda *columns: torch.cat(columns), *self.batches)

    def with_observations(self, steps: Columns) -> Columns:
        """Some of the table's rows, with their observations back."""
        return steps | {"obs": tree.map_structure(FrameStore.get, self.stores, steps["obs"])}
