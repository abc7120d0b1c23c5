"""A batch as named columns of tensors, and ways to select its rows."""

from dataclasses import dataclass
from typing import Any

import tree
from torch import Tensor

Columns = dict[str, Any]
"""A batch as named tensors, each with one row per step. `Dict` observations are nested dicts."""


@dataclass(frozen=True)
class Recurrence:
    state_size: int
    envs: int
    longest_sequence: int

    def sequence_length(self, steps: int) -> int:
        """Return the longest allowed length that divides `steps`, so that no padding is needed."""
        return max(n for n in range(1, min(steps, self.longest_sequence) + 1) if steps % n == 0)

    def sequences(self, column: Tensor) -> Tensor:
        """Reshape a batch's flat [T × N] column to [sequences, length].

        A sequence is consecutive steps of one env. At an episode start in it, the state is reset.
        """
        by_env = column.reshape(-1, self.envs).T
        return by_env.reshape(-1, self.sequence_length(by_env.shape[1]))


def select_rows(columns: Any, index: Any) -> Any:
    """Index every array in a nested structure by `index`. Plain integers are passed through."""
    return tree.map_structure(lambda c: c if isinstance(c, int) else c[index], columns)


def gather_rows(columns: Columns, rows: Tensor) -> Columns:
    """Do as `select_rows` does, but copy each tensor's rows whole and not element by element."""
    return gather_rows_by_device(columns, rows, rows)


def gather_rows_by_device(columns: Columns, cpu_rows: Tensor, device_rows: Tensor) -> Columns:
    """Index CPU columns by `cpu_rows`, and GPU columns by `device_rows`: the same indices."""

    def gather(column: Any) -> Any:
        if not isinstance(column, Tensor):
            return select_rows(column, cpu_rows)
        return column.index_select(0, cpu_rows if column.is_cpu else device_rows)

    return tree.map_structure(gather, columns)


def count_rows(columns: Any) -> int:
    return len(next(each for each in tree.flatten(columns) if not isinstance(each, int)))


def round_to_sequences(count: int, columns: Columns) -> int:
    """Round a row count down to a whole number of sequences, with a minimum of one sequence."""
    length: int = columns.get("sequence_length", 1)
    return max(1, count // length) * length
