"""A replay buffer that holds every batch since PPG's last auxiliary phase, for the next one."""

from functools import partial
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
        """Store `batch`. `observations` are the batch's observations, as tensors or arrays."""
        self.stores = self.stores or tree.map_structure(lambda _: FrameStore(), observations)
        observations = tree.map_structure(torch.as_tensor, observations)
        kept = {name: batch[name].clone() for name in KEPT if name in batch}
        kept["obs"] = tree.map_structure(FrameStore.add, self.stores, observations)
        self.batches.append(kept)

    def table(self) -> Columns:
        """Return all stored batches concatenated. `obs` holds FrameStore indices, on the CPU."""
        return tree.map_structure(lambda *columns: torch.cat(columns), *self.batches)

    def with_observations(self, steps: Columns) -> Columns:
        """Return `steps`, rows of `table()`, with the indices replaced by the observations."""
        get = partial(FrameStore.get, device=steps["value_targets"].device)
        return steps | {"obs": tree.map_structure(get, self.stores, steps["obs"])}
