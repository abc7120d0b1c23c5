"""Part of a network as a list of operations, and how that list is split, fused and differentiated.

Operations refer to tensors by integer id. No operation overwrites an existing tensor.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

BLOCK, MAX_ROW_FLOATS = 16, 1 << 16  # Must match feature_maps.h, which explains them.
NONE = -1  # The tensor id of an unused operand.

Shape = tuple[int, ...]
"""(channels, height, width) for a feature map, or the full shape for a weight or a bias."""


class OpType(IntEnum):
    CONV = 0
    """conv(input, weight) + bias + skip. If `input_relu` is set, ReLU is applied to the input."""
    CONV_INPUT_GRAD = 1
    """A convolution's input gradient, zeroed where `relu_mask` <= 0, plus `skip`."""
    CONV_WEIGHT_GRAD = 2
    """A convolution's weight gradient. Reads the output gradient in `relu_mask`; writes `bias`.

    With `argmax`, the output went into a pool, and `relu_mask` is the pool's output gradient.
    """
    POOL = 3
    """A 3×3 max-pool of stride 2, padded by `top` and `left`. Also writes `argmax`."""
    POOL_GRAD = 4
    ELEMENTWISE = 5
    """`input`, zeroed where `relu_mask` <= 0, plus `skip`: a ReLU, a sum or either's gradient."""
    NORMALISE = 6
    """`uint8` frames as floats: (channel c - its mean if `centre`) × `weight[c]`."""


class Operation(NamedTuple):
    type: OpType
    output: int
    input: int
    input_relu: bool = False
    relu_mask: int = NONE
    skip: int = NONE
    weight: int = NONE
    bias: int = NONE
    argmax: int = NONE
    top: int = 0
    left: int = 0
    centre: bool = False

    @property
    def tensors(self) -> list[int]:
        ids = (self.output, self.input, self.relu_mask, self.skip, self.weight, self.bias)
        return [each for each in (*ids, self.argmax) if each != NONE]


def split(
    ops: Sequence[Operation], live: Collection[int], cut_at_live: bool
) -> Iterator[tuple[tuple[Operation, ...], tuple[int, ...], tuple[int, ...]]]:
    """Yield each subgraph's (ops, inputs, outputs). The model still refers to `live` tensors."""
    last_use = {tensor: i for i, op in enumerate(ops) for tensor in op.tensors}
    start = 0
    for i, op in enumerate(ops):
        cut = cut_at_live and op.output in live and last_use[op.output] > i
        if cut or i == len(ops) - 1:
            part, start = tuple(ops[start : i + 1]), i + 1
            written = {tensor for each in part for tensor in (each.output, each.argmax)}
            inputs = {tensor for each in part for tensor in each.tensors} - written
            if outputs := [o.output for o in part if o.output in live or last_use[o.output] > i]:
                yield part, tuple(sorted(inputs)), tuple(outputs)


def fuse(ops: Sequence[Operation], outputs: Collection[int]) -> list[Operation]:
    """Merge into each convolution the ReLU before it and the sum after it; drop unused results."""
    relus = {o.output: o.input for o in ops if o.type is OpType.ELEMENTWISE and o.relu_mask != NONE}
    ops = [
        op._replace(input=relus[op.input], input_relu=True)
        if op.type is OpType.CONV and op.input in relus
        else op
        for op in ops
    ]
    uses = Counter([*outputs, *(tensor for op in ops for tensor in op.tensors)])
    read_once = {op.output: op for op in ops if op.type is OpType.CONV and uses[op.output] == 2}

    def fuse_sum(op: Operation) -> Operation:
        if op.type is OpType.ELEMENTWISE and op.skip != NONE:
            for term, other in ((op.input, op.skip), (op.skip, op.input)):
                if term in read_once:
                    return read_once[term]._replace(output=op.output, skip=other)
        return op

    needed, kept = set(outputs), []
    for op in map(fuse_sum, reversed(ops)):
        if op.output in needed:
            needed.update(op.tensors)
            kept.append(op)
    return kept[::-1]


def differentiate(
    ops: Sequence[Operation], shapes: list[Shape], grads: dict[int, int], leaves: Collection[int]
) -> list[Operation]:
    """Return the backward operations, which compute the gradients of the tensors in `leaves`.

    `grads` maps a tensor's id to its gradient's id, at first for the outputs only. This function
    adds the other gradients to `grads`, and appends the new tensors' shapes to `shapes`.
    """
    needs_grad, backward = set(leaves), []
    for op in ops:
        if needs_grad.intersection(op.tensors):
            needs_grad.add(op.output)

    def new_grad(tensor: int) -> int:
        shapes.append(shapes[tensor])
        grads[tensor] = len(shapes) - 1
        return grads[tensor]

    def add_grad(tensor: int, how: OpType, grad: int, mask: int = NONE, weight: int = NONE) -> None:
        so_far = grads.get(tensor, NONE)
        if (how, mask, so_far) == (OpType.ELEMENTWISE, NONE, NONE):
            grads[tensor] = grad
        else:
            backward.append(Operation(how, new_grad(tensor), grad, False, mask, so_far, weight))

    for op in reversed(ops):
        if (grad := grads.get(op.output)) is None:
            continue
        if op.skip in needs_grad:
            add_grad(op.skip, OpType.ELEMENTWISE, grad)
        if op.weight in needs_grad or op.bias in needs_grad:
            operands = new_grad(op.weight), op.input, op.input_relu, grad
            bias_grad = NONE if op.bias == NONE else new_grad(op.bias)
            backward.append(Operation(OpType.CONV_WEIGHT_GRAD, *operands, bias=bias_grad))
        if op.input not in needs_grad:
            continue
        if op.type is OpType.CONV:
            mask = op.input if op.input_relu else NONE
            add_grad(op.input, OpType.CONV_INPUT_GRAD, grad, mask, op.weight)
        elif op.type is OpType.POOL:
            shapes.append(shapes[op.input])
            backward.append(op._replace(type=OpType.POOL_GRAD, output=len(shapes) - 1, input=grad))
            add_grad(op.input, OpType.ELEMENTWISE, len(shapes) - 1)
        else:
            add_grad(op.input, OpType.ELEMENTWISE, grad, op.relu_mask)
    return _fuse_pool_grads(backward, shapes, [grads[n] for n in leaves if n in grads])


def _fuse_pool_grads(
    backward: Sequence[Operation], shapes: Sequence[Shape], results: Collection[int]
) -> list[Operation]:
    """Merge a pool's gradient into a first layer's weight gradient, if nothing else reads it."""
    uses = Counter([*results, *(tensor for op in backward for tensor in op.tensors)])
    pools = {o.output: o for o in backward if o.type is OpType.POOL_GRAD and uses[o.output] == 2}
    fused = list(backward)
    for op in backward:
        first_layer = op.type is OpType.CONV_WEIGHT_GRAD and shapes[op.input][0] < BLOCK
        if first_layer and (pool := pools.get(op.relu_mask)):
            fused[fused.index(op)] = op._replace(
                relu_mask=pool.input, argmax=pool.argmax, top=pool.top, left=pool.left
            )
            fused.remove(pool)
    return fused


def with_recomputed(ops: Sequence[Operation], recomputed: Sequence[Operation]) -> list[Operation]:
    """Insert each `recomputed` operation before the first of `ops` that reads its output."""
    waiting, merged = {op.output: op for op in recomputed}, []
    for op in ops:
        merged += [waiting.pop(tensor) for tensor in op.tensors if tensor in waiting]
        merged.append(op)
    return merged
