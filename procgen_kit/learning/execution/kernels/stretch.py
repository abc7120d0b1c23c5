"""A stretch of a network as one node of torch's autograd."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from procgen_kit.learning.execution.kernels.compiling import NoKernels
from procgen_kit.learning.execution.kernels.program import Program
from procgen_kit.learning.execution.kernels.steps import (
    NONE,
    Kind,
    Shape,
    Step,
    differentiated,
    fused,
)


class Stretch(NamedTuple):
    steps: tuple[Step, ...]
    shapes: tuple[Shape, ...]
    given: tuple[int, ...]
    wanted: tuple[int, ...]
    """Those of the given tensors that need a gradient."""
    results: tuple[int, ...]


class Unfilled(torch.autograd.Function):
    """The history of a tensor until it is filled in. A gradient that comes this way would be lost.

    It comes from what takes the tensor without telling torch: TorchScript, or another `Function`.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, learnt: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:
        if gradient is not None:
            raise NoKernels("a feature map goes straight into an autograd.Function or TorchScript")
        return None, None


class Fill(torch.autograd.Function):
    """Takes the given tensors and then the results, and fills the results in."""

    @staticmethod
    def forward(
        ctx: Any, library: ctypes.CDLL, stretch: Stretch, frames: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        program, _, kept = _forwards(stretch)
        known = dict(zip(stretch.given + stretch.results, tensors, strict=True))
        known |= {n: empty(frames, stretch.shapes[n]) for n in kept if n not in known}
        program.run(library, known, frames)
        results = tensors[len(stretch.given) :]
        ctx.mark_dirty(*results)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(known[n] for n in kept))
        ctx.call = library, stretch, frames
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        library, stretch, frames = ctx.call
        try:
            known = dict(zip(_forwards(stretch)[2], ctx.saved_tensors, strict=True))
        except RuntimeError as error:  # They keep a ReLU's input, where torch keeps its output.
            raise NoKernels("a feature map was changed in place, or freed, after use") from error
        arrived = {n: g for n, g in zip(stretch.results, gradients, strict=True) if g is not None}
        if torch.is_grad_enabled():  # As for a gradient penalty.
            raise NoKernels("the loss needs a second derivative, which cpu_kernels do not have")
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        program, numbers, made = _backwards(stretch, tuple(arrived))
        for number, gradient in enumerate(arrived.values(), len(stretch.shapes)):
            known[number] = gradient.contiguous(memory_format=torch.channels_last)
        known |= {number: empty(frames, shape) for number, shape in made.items()}
        if program:
            program.run(library, known, frames)
        found = (known[numbers[n]] if n in numbers else None for n in stretch.given)
        return None, None, None, *found, *(None for _ in stretch.results)


def empty(frames: int, shape: Shape) -> Tensor:
    size = (frames, *shape) if len(shape) == 3 else shape
    layout = torch.channels_last if len(size) == 4 else torch.contiguous_format
    return torch.empty(size, dtype=torch.float32, device="cpu", memory_format=layout)


@functools.lru_cache(256)
def _forwards(stretch: Stretch) -> tuple[Program, Sequence[Step], Sequence[int]]:
    """Its program, its steps, and the tensors that the backward pass will read."""
    steps, kept = fused(stretch.steps, stretch.results), set()
    if not stretch.wanted:
        steps = [step._replace(winners=NONE) for step in steps]
    for s in steps if stretch.wanted else ():
        kept |= {s.input, s.weight} if s.kind is Kind.CONVOLVE else {s.gate, s.winners}
    whole = {*stretch.given, *stretch.results, *kept}
    return Program(steps, stretch.shapes, whole), steps, sorted(kept - {NONE})


@functools.lru_cache(256)
def _backwards(
    stretch: Stretch, arrived: tuple[int, ...]
) -> tuple[Program | None, dict[int, int], dict[int, Shape]]:
    """Its program, the number of each given tensor's gradient, and the tensors to make for it."""
    _, steps, kept = _forwards(stretch)
    shapes = [*stretch.shapes, *(stretch.shapes[n] for n in arrived)]
    gradients = {n: number for number, n in enumerate(arrived, len(stretch.shapes))}
    there = {*kept, *gradients.values()}
    back = differentiated(steps, shapes, gradients, stretch.wanted)
    numbers = {n: gradients[n] for n in stretch.given if n in gradients}
    made = {number: shapes[number] for number in numbers.values() if number not in there}
    return Program(back, shapes, {*there, *made}) if back else None, numbers, made
