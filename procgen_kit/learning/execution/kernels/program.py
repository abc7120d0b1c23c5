"""Lay a list of steps out in memory, and hand it to `program.c`."""

import ctypes
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from procgen_kit.learning.execution.kernels.steps import SIDE, Kind, Shape, Step

_FRAMES_AT_ONCE = 8  # For each thread. From 2 to 16, the speed changes by a tenth.
_PIXELS_IN_A_TILE = 16


class Program:
    def __init__(
        self, steps: Sequence[Step], shapes: Sequence[Shape], whole: Collection[int]
    ) -> None:
        """Only the `whole` tensors exist for all frames. The rest stay in each thread's cache."""
        spans = _spans(steps, whole)
        joined = np.zeros(len(steps), bool)
        fleeting = set(_beside_pools(steps, shapes, spans))
        for tensor in fleeting:
            joined[spans[tensor][0] : spans[tensor][-1]] = True
        runs = np.cumsum([0, *~joined[:-1]])  # Joined steps take turns, so all of theirs is in use.

        values = np.zeros((len(shapes), 5), np.int64)
        taken: list[tuple[int, int, int]] = []
        for tensor, shape in enumerate(shapes):
            if len(shape) == 3:
                values[tensor, 2:] = *shape[1:], shape[0]
        for tensor, span in spans.items():
            frames = 1 if tensor in fleeting else _FRAMES_AT_ONCE
            size = frames * math.prod(shapes[tensor])
            taken = [each for each in taken if each[2] >= runs[span[0]]]
            offset = _first_gap(taken, size)
            taken.append((offset, offset + size, runs[span[-1]]))
            values[tensor, :2] = frames, offset

        self._tables = np.column_stack([np.array(steps, np.int64), joined]), values
        addresses = [table.ctypes.data for table in self._tables]
        self._program = (ctypes.c_long * 5)(*addresses, len(steps), len(shapes), _FRAMES_AT_ONCE)
        self._count = len(shapes)

    def run(self, library: ctypes.CDLL, tensors: Mapping[int, Tensor], frames: int) -> None:
        pointers = (ctypes.c_void_p * self._count)()
        for number, tensor in tensors.items():
            pointers[number] = tensor.data_ptr()
        threads = min(torch.get_num_threads(), frames)
        size = library.memory_size(self._program, threads)
        memory = torch.empty(size, dtype=torch.float32, device="cpu")
        library.run(self._program, pointers, frames, memory.data_ptr(), threads)


def _spans(steps: Sequence[Step], whole: Collection[int]) -> dict[int, list[int]]:
    """The steps that touch each tensor, for those that are not whole, in the order of making."""
    spans: dict[int, list[int]] = {}
    for i, step in enumerate(steps):
        for tensor in set(step.touches).difference(whole):
            spans.setdefault(tensor, []).append(i)
    return spans


def _beside_pools(
    steps: Sequence[Step], shapes: Sequence[Shape], spans: Mapping[int, list[int]]
) -> Iterator[int]:
    """A pool's large side is the largest tensor by far, so one frame of it is made at a time."""
    for step in steps:
        large = {Kind.POOL: step.input, Kind.UNPOOL: step.output}.get(step.kind, -1)
        fills_a_block = math.prod(shapes[large][1:]) >= SIDE * _PIXELS_IN_A_TILE
        if large in spans and spans[large][-1] - spans[large][0] <= 2 and fills_a_block:
            yield large


def _first_gap(taken: Sequence[tuple[int, int, int]], size: int) -> int:
    offset = 0
    for start, end, _ in sorted(taken):
        if offset + size <= start:
            break
        offset = end
    return offset
