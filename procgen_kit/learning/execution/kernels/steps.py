"""A stretch of a network as a list of steps, and how such a list is fused and differentiated.

Tensors are known by their numbers, and no step changes one that is already there.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

SIDE, LONGEST_ROW = 16, 1 << 16  # As in pictures.h.
NONE = -1

Shape = tuple[int, ...]
"""Of pictures, (channels, height, width), without the frames. Of a weight or a bias, all of it."""


class Kind(IntEnum):
    CONVOLVE = 0
    """conv(input, weight) + bias + skip, with a ReLU on the input if `rectified`."""
    CONVOLVE_BACK = 1
    """Its input's gradient, where `gate` is positive, plus `skip`."""
    FILTER_GRADIENT = 2
    """Its weight's gradient, with its own in `gate`. The bias's is written to `bias`."""
    POOL = 3
    """3×3 and of stride 2. Each maximum's place is written to `winners`."""
    UNPOOL = 4
    MIX = 5
    """`input` where `gate` is positive, plus `skip`: a ReLU, a sum, or the gradient of either."""


class Step(NamedTuple):
    kind: Kind
    output: int
    input: int
    rectified: bool = False
    gate: int = NONE
    skip: int = NONE
    weight: int = NONE
    bias: int = NONE
    winners: int = NONE
    top: int = 0
    left: int = 0

    @property
    def touches(self) -> list[int]:
        named = (self.output, self.input, self.gate, self.skip, self.weight, self.bias)
        return [each for each in (*named, self.winners) if each != NONE]


def parts(
    steps: Sequence[Step], held: Collection[int], cut_at_held: bool
) -> Iterator[tuple[tuple[Step, ...], tuple[int, ...], tuple[int, ...]]]:
    """The steps in one run, or in several: each with what it reads from before, and must leave."""
    last_use = {tensor: i for i, step in enumerate(steps) for tensor in step.touches}
    start = 0
    for i, step in enumerate(steps):
        cut = cut_at_held and step.output in held and last_use[step.output] > i
        if cut or i == len(steps) - 1:
            part, start = tuple(steps[start : i + 1]), i + 1
            made = {tensor for each in part for tensor in (each.output, each.winners)}
            inputs = {tensor for each in part for tensor in each.touches} - made
            if outputs := [s.output for s in part if s.output in held or last_use[s.output] > i]:
                yield part, tuple(sorted(inputs)), tuple(outputs)


def fused(steps: Sequence[Step], results: Collection[int]) -> list[Step]:
    """Each convolution takes in the ReLU before it and the sum after it, where it can."""
    rectifying = {s.output: s.input for s in steps if s.kind is Kind.MIX and s.gate != NONE}
    steps = [
        s._replace(input=rectifying[s.input], rectified=True)
        if s.kind is Kind.CONVOLVE and s.input in rectifying
        else s
        for s in steps
    ]
    uses = Counter([*results, *(each for step in steps for each in step.touches)])
    used_once = {s.output: s for s in steps if s.kind is Kind.CONVOLVE and uses[s.output] == 2}

    def summing(s: Step) -> Step:
        if s.kind is Kind.MIX and s.skip != NONE:
            for one, other in ((s.input, s.skip), (s.skip, s.input)):
                if one in used_once:
                    return used_once[one]._replace(output=s.output, skip=other)
        return s

    needed, kept = set(results), []
    for step in map(summing, reversed(steps)):
        if step.output in needed:
            needed.update(step.touches)
            kept.append(step)
    return kept[::-1]


def differentiated(
    steps: Sequence[Step], shapes: list[Shape], gradients: dict[int, int], wanted: Collection[int]
) -> list[Step]:
    """The steps that lead from the results' `gradients` to those of the `wanted` tensors.

    It adds the tensors that it makes to `shapes`, and each one's gradient to `gradients`.
    """
    wanted, back = set(wanted), []
    for step in steps:
        if wanted.intersection(step.touches):
            wanted.add(step.output)

    def gradient_of(tensor: int) -> int:
        shapes.append(shapes[tensor])
        gradients[tensor] = len(shapes) - 1
        return gradients[tensor]

    def add(tensor: int, kind: Kind, source: int, gate: int = NONE, weight: int = NONE) -> None:
        so_far = gradients.get(tensor, NONE)
        if (kind, gate, so_far) == (Kind.MIX, NONE, NONE):
            gradients[tensor] = source
        else:
            back.append(Step(kind, gradient_of(tensor), source, False, gate, so_far, weight))

    for s in reversed(steps):
        if s.output not in gradients:
            continue
        own = gradients[s.output]
        if s.skip in wanted:
            add(s.skip, Kind.MIX, own)
        if s.weight in wanted or s.bias in wanted:
            weight, bias = gradient_of(s.weight), NONE if s.bias == NONE else gradient_of(s.bias)
            back.append(Step(Kind.FILTER_GRADIENT, weight, s.input, s.rectified, own, bias=bias))
        if s.input not in wanted:
            continue
        if s.kind is Kind.CONVOLVE:
            add(s.input, Kind.CONVOLVE_BACK, own, s.input if s.rectified else NONE, s.weight)
        elif s.kind is Kind.POOL:
            shapes.append(shapes[s.input])
            back.append(s._replace(kind=Kind.UNPOOL, output=len(shapes) - 1, input=own))
            add(s.input, Kind.MIX, len(shapes) - 1)
        else:
            add(s.input, Kind.MIX, own, s.gate)
    return back
