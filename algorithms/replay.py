"""A replay buffer that holds every batch since PPG's last auxiliary phase, for the next one."""

from typing import Any

import torch
import tree

from algorithms.frame_store import FrameStore
from procgen_kit.learning.network import Columns

KEPT = ("prev_actions", "episode_starts", "state", "value_targets")


class Replay:
    def __init__(self) -> None:
        self.batches: list[Columns] = []
        self.stores: Any = None  # A FrameStore, or one per key of a `Dict` observation.

    @property
    def nbytes(self) -> int:
        columns = sum(column.nbytes for column in tree.flatten(self.batches))
        return columns + sum(store.nbytes for store in tree.flatten(self.stores or []))

    def add(self, observations: Any, batch: Columns) -> None:
        """Store `batch`. `observations` are that batch's observations, as NumPy arrays."""
        self.stores = self.stores or tree.map_structure(lambda _: FrameStore(), observations)
        indices = tree.map_structure(FrameStore.add, self.stores, observations)
        device = batch["value_targets"].device
        self.batches.append(
            {name: batch[name].clone() for name in KEPT if name in batch}
            | {"obs": tree.map_structure(lambda n: torch.from_numpy(n).to(device), indices)}
        )

    def table(self) -> Columns:
        """Return all stored batches concatenated, with FrameStore indices in the `obs` column."""
        return tree.map_structure(lambda *columns: torch.cat(columns), *self.batches)

    def with_observations(self, steps: Columns) -> Columns:
        """Return `steps`, rows of `table()`, with the indices replaced by the observations."""
        return steps | {"obs": tree.map_structure(FrameStore.get, self.stores, steps["obs"])}
