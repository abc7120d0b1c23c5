"""Run a fused subgraph as one autograd node: lay it out in memory and pass it to `program.c`."""

import ctypes
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from procgen_kit.learning.execution.kernels import operations
from procgen_kit.learning.execution.kernels.library import KernelError
from procgen_kit.learning.execution.kernels.operations import BLOCK, NONE, Operation, OpType, Shape

_CHUNK_FRAMES = 8  # A thread runs this many frames at a time. From 2 to 16, speed varies by 10%.
_PIXELS_PER_TILE = 16


class Subgraph(NamedTuple):
    ops: tuple[Operation, ...]
    shapes: tuple[Shape, ...]
    inputs: tuple[int, ...]
    inputs_needing_grad: tuple[int, ...]
    outputs: tuple[int, ...]


class FusedSubgraph(torch.autograd.Function):
    """Takes a subgraph's inputs followed by its output tensors, and fills the outputs in place."""

    @staticmethod
    def forward(
        ctx: Any, library: ctypes.CDLL, graph: Subgraph, frames: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        program, ops, saved = _plan_forward(graph)
        by_id = dict(zip(graph.inputs + graph.outputs, tensors, strict=True))
        dtypes = {op.argmax: torch.uint8 for op in ops}
        for n in set(saved).difference(by_id):
            by_id[n] = empty(frames, graph.shapes[n], dtypes.get(n, torch.float32))
        program.run(library, by_id, frames)
        outputs = tensors[len(graph.inputs) :]
        ctx.mark_dirty(*outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(by_id[n] for n in saved))
        ctx.call = library, graph, frames
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        library, graph, frames = ctx.call
        try:
            by_id = dict(zip(_plan_forward(graph)[2], ctx.saved_tensors, strict=True))
        except RuntimeError as error:  # torch may succeed: it saves a ReLU's output, not its input.
            raise KernelError("a feature map was changed in place, or freed, after use") from error
        incoming = {n: g for n, g in zip(graph.outputs, gradients, strict=True) if g is not None}
        if torch.is_grad_enabled():  # `create_graph=True`, as used by a gradient penalty.
            raise KernelError("the loss needs a second derivative, which cpu_kernels do not have")
        if not incoming:
            return (None,) * len(ctx.needs_input_grad)
        program, grad_ids, to_allocate = _plan_backward(graph, tuple(incoming))
        for n, gradient in enumerate(incoming.values(), len(graph.shapes)):
            by_id[n] = gradient.contiguous(memory_format=torch.channels_last)
        by_id |= {n: empty(frames, shape) for n, shape in to_allocate.items()}
        if program:
            program.run(library, by_id, frames)
        input_grads = (by_id[grad_ids[n]] if n in grad_ids else None for n in graph.inputs)
        return None, None, None, *input_grads, *(None for _ in graph.outputs)


class Program:
    def __init__(
        self, ops: Sequence[Operation], shapes: Sequence[Shape], external: Collection[int]
    ) -> None:
        """Place all tensors in per-thread buffers, except the `external` ones, which torch owns."""
        uses: dict[int, list[int]] = {}  # Each buffered tensor's operations, by index.
        for i, op in enumerate(ops):
            for tensor in set(op.tensors).difference(external):
                uses.setdefault(tensor, []).append(i)
        chained = np.zeros(len(ops), bool)
        single_frame = set(_single_frame_tensors(ops, shapes, uses))
        for tensor in single_frame:
            chained[uses[tensor][0] : uses[tensor][-1]] = True
        # Chained operations alternate frame by frame, so their buffers are all in use at once.
        chain_of = np.cumsum([0, *~chained[:-1]])

        layouts = np.zeros((len(shapes), 5), np.int64)  # Rows of `Layout` in program.c.
        in_use: list[tuple[int, int, int]] = []  # (start offset, end offset, last chain to use it)
        for tensor, shape in enumerate(shapes):
            if len(shape) == 3:
                layouts[tensor, 2:] = *shape[1:], shape[0]
        for tensor, indices in uses.items():
            frames = 1 if tensor in single_frame else _CHUNK_FRAMES
            size = frames * math.prod(shapes[tensor])
            in_use = [each for each in in_use if each[2] >= chain_of[indices[0]]]
            offset = _first_free_offset(in_use, size)
            in_use.append((offset, offset + size, chain_of[indices[-1]]))
            layouts[tensor, :2] = frames, offset

        self._tables = np.column_stack([np.array(ops, np.int64), chained]), layouts
        addresses = [table.ctypes.data for table in self._tables]
        self._struct = (ctypes.c_long * 5)(*addresses, len(ops), len(shapes), _CHUNK_FRAMES)
        self._tensor_count = len(shapes)

    def run(self, library: ctypes.CDLL, tensors: Mapping[int, Tensor], frames: int) -> None:
        pointers = (ctypes.c_void_p * self._tensor_count)()
        for tensor_id, tensor in tensors.items():
            pointers[tensor_id] = tensor.data_ptr()
        threads = min(torch.get_num_threads(), frames)
        size = library.memory_size(self._struct, threads)
        memory = torch.empty(size, dtype=torch.float32, device="cpu")
        library.run(self._struct, pointers, frames, memory.data_ptr(), threads)


def empty(frames: int, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
    size = (frames, *shape) if len(shape) == 3 else shape
    layout = torch.channels_last if len(size) == 4 else torch.contiguous_format
    return torch.empty(size, dtype=dtype, device="cpu", memory_format=layout)


@functools.lru_cache(256)
def _plan_forward(graph: Subgraph) -> tuple[Program, Sequence[Operation], Sequence[int]]:
    """Return the forward program, the fused operations and the tensors to save for backward."""
    ops, saved = operations.fuse(graph.ops, graph.outputs), set()
    if graph.inputs_needing_grad:
        for op in ops:
            saved |= {op.input, op.weight} if op.type is OpType.CONV else {op.relu_mask, op.argmax}
        for op in _recomputed(ops):
            saved = saved - {op.output} | {op.input, op.weight}
    else:
        ops = [op._replace(argmax=NONE) for op in ops]
    external = {*graph.inputs, *graph.outputs, *saved}
    return Program(ops, graph.shapes, external), ops, sorted(saved - {NONE})


@functools.lru_cache(256)
def _plan_backward(
    graph: Subgraph, outputs_with_grad: tuple[int, ...]
) -> tuple[Program | None, dict[int, int], dict[int, Shape]]:
    """Return the backward program, each input's gradient id and the tensors to allocate."""
    _, ops, saved = _plan_forward(graph)
    shapes = [*graph.shapes, *(graph.shapes[n] for n in outputs_with_grad)]
    grads = {n: grad for grad, n in enumerate(outputs_with_grad, len(graph.shapes))}
    existing = {*saved, *grads.values()}
    backward = operations.differentiate(ops, shapes, grads, graph.inputs_needing_grad)
    backward = operations.with_recomputed(backward, _recomputed(ops))
    grad_ids = {n: grads[n] for n in graph.inputs if n in grads}
    new = {n: shapes[n] for n in grad_ids.values() if n not in existing}
    return Program(backward, shapes, {*existing, *new}) if backward else None, grad_ids, new


def _recomputed(ops: Sequence[Operation]) -> list[Operation]:
    """Return the operations to repeat in the backward pass, which is faster than saving results."""
    return [op for op in ops if op.type is OpType.NORMALISE]


def _single_frame_tensors(
    ops: Sequence[Operation], shapes: Sequence[Shape], uses: Mapping[int, list[int]]
) -> Iterator[int]:
    """Yield the largest feature maps and gradients, to buffer a frame at a time to save cache."""
    for op in ops:
        largest = {OpType.POOL: op.input, OpType.POOL_GRAD: op.output, OpType.NORMALISE: op.output}
        large = largest.get(op.type, NONE)
        fills_a_block_of_tiles = math.prod(shapes[large][1:]) >= BLOCK * _PIXELS_PER_TILE
        if large in uses and uses[large][-1] - uses[large][0] <= 2 and fills_a_block_of_tiles:
            yield large


def _first_free_offset(in_use: Sequence[tuple[int, int, int]], size: int) -> int:
    offset = 0
    for start, end, _ in sorted(in_use):
        if offset + size <= start:
            break
        offset = end
    return offset
