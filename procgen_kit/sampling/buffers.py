"""A [T, N] batch that is filled piece by piece, in arrays that are used again."""

from typing import Any

import numpy as np
import tree
from numpy.typing import NDArray

from procgen_kit.learning.network import Columns, rows


class Buffers:
    def __init__(self, envs: int) -> None:
        self._length, self._envs = 0, envs
        self._columns: Columns = {}

    def make_room(self, length: int) -> None:
        if length > self._length:
            self._length, self._columns = length, {}

    def store(self, columns: Columns, when: int | slice, slots: slice) -> None:
        """Arrays of [n, ...] for one step, or of [t, n, ...] for a slice of steps."""
        leading = 2 if isinstance(when, slice) else 1

        def allocate(array: NDArray[Any]) -> NDArray[Any]:
            return np.empty((self._length, self._envs, *array.shape[leading:]), array.dtype)

        for name, column in columns.items():
            if name not in self._columns:
                self._columns[name] = tree.map_structure(allocate, column)
            buffers = tree.flatten(self._columns[name])
            for buffer, array in zip(buffers, tree.flatten(column), strict=True):
                buffer[when, slots] = array

    def first(self, length: int) -> Columns:
        return rows(self._columns, slice(length))


def bootstrapped(batch: Columns, last_values: NDArray[np.float32]) -> Columns:
    """`batch`, with the value of what followed each step."""
    following = np.concatenate([batch["vf_preds"][1:], last_values[None]])
    return batch | {"values_bootstrapped": following}
