"""Have any model's convolutions, ReLUs, sums and max-pools run on the kit's CPU kernels.

Inside `with Deferring(...)`, torch hands over each call. One that the kernels cover is noted, and
answered with a tensor that is still empty. Before any other call, the noted ones are run together,
and those of their tensors that the model still holds are filled in. The model's Python runs on
every pass and its weights are read anew, so nothing can go stale.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from procgen_kit.learning.execution.kernels.steps import (
    LONGEST_ROW,
    NONE,
    SIDE,
    Kind,
    Shape,
    Step,
    parts,
)
from procgen_kit.learning.execution.kernels.stretch import Fill, Stretch, Unfilled, empty

_MOST_CHANNELS = 512  # Beyond this the transformed filters fall out of the cache.
_LOOKS_ONLY = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim),
}


def covers(weight: Tensor) -> bool:
    outputs, inputs, *window = weight.shape
    return window == [3, 3] and outputs % SIDE == 0 and max(inputs, outputs) <= _MOST_CHANNELS


class Deferring(TorchFunctionMode):
    def __init__(self, library: ctypes.CDLL, poison: bool = False) -> None:
        """With `poison`, a tensor holds NaN until it is filled in, to expose an early reader."""
        super().__init__()
        self._library, self._poison = library, poison
        self._begin()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _LOOKS_ONLY:
            own = _COVERED.get(func)
            if own and (result := own(self, *args, **kwargs)) is not None:
                return result
            self._run()
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._run()

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        usual = _pair(stride) == _pair(dilation) == (1, 1) and groups == 1
        if not (usual and _pair(padding) in ((1, 1), ("same", "same"))):
            return None
        if not (_is_plain(input) and _is_plain(weight) and covers(weight)):
            return None
        (_, inputs, height, width), outputs = input.shape, len(weight)
        fits = weight.shape[1] == inputs and width * max(inputs, outputs) <= LONGEST_ROW
        biased = bias is None or (_is_plain(bias, 1) and bias.shape == (outputs,))
        if not (fits and biased) or (inputs % SIDE and input.requires_grad) or self._place(weight):
            return None
        source = self._number(input.contiguous(memory_format=torch.channels_last))
        weights = self._give(weight.contiguous(memory_format=torch.channels_last), weight.shape)
        biases = NONE if bias is None else self._give(bias.contiguous(), bias.shape)
        return self._note(
            Kind.CONVOLVE, (outputs, height, width), source, weight=weights, bias=biases
        )

    def max_pool2d(
        self,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | None:
        usual = (_pair(kernel_size), _pair(stride), _pair(dilation)) == ((3, 3), (2, 2), (1, 1))
        if return_indices or not (usual and _is_picture(input) and set(_pair(padding)) <= {0, 1}):
            return None
        (_, channels, height, width), (top, left) = input.shape, _pair(padding)
        if min(height, width) < 3:
            return None
        shape = channels, _pooled(height, top, ceil_mode), _pooled(width, left, ceil_mode)
        source = self._number(input)
        return self._note(Kind.POOL, shape, source, winners=self._new(shape), top=top, left=left)

    def relu(self, input: Tensor, inplace: bool = False) -> Tensor | None:
        if not _is_picture(input) or (inplace and not self._may_change(input)):
            return None
        source, into = self._number(input), input if inplace else None
        return self._note(Kind.MIX, input.shape[1:], source, into, gate=source)

    def relu_(self, input: Tensor) -> Tensor | None:
        return self.relu(input, inplace=True)

    def add(self, input: Any, other: Any, *, inplace: bool = False, **more: Any) -> Tensor | None:
        if more or not (_is_picture(input) and _is_picture(other) and input.shape == other.shape):
            return None
        if inplace and not self._may_change(input):
            return None
        source, into = self._number(input), input if inplace else None
        return self._note(Kind.MIX, input.shape[1:], source, into, skip=self._number(other))

    def add_(self, input: Any, other: Any, **more: Any) -> Tensor | None:
        return self.add(input, other, inplace=True, **more)

    def _begin(self) -> None:
        self._steps: list[Step] = []
        self._shapes: list[Shape] = []
        self._given: dict[int, Tensor] = {}
        self._unfilled: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._frames, self._learning = 0, False

    def _place(self, tensor: Tensor) -> int | None:
        """Its number if it is unfilled. That is never 0, which is a given tensor's."""
        reference, number = self._unfilled.get(id(tensor), (None, None))
        return number if reference and reference() is tensor else None

    def _may_change(self, tensor: Tensor) -> bool:
        return bool(self._place(tensor)) and self._learning == torch.is_grad_enabled()

    def _number(self, pictures: Tensor) -> int:
        if (conditions := (len(pictures), torch.is_grad_enabled())) != (
            self._frames,
            self._learning,
        ):
            self._run()
            self._frames, self._learning = conditions
        return self._place(pictures) or self._give(pictures, pictures.shape[1:])

    def _give(self, tensor: Tensor, shape: Sequence[int]) -> int:
        self._given[number := self._new(shape)] = tensor
        return number

    def _new(self, shape: Sequence[int]) -> int:
        self._shapes.append(tuple(shape))
        return len(self._shapes) - 1

    def _note(
        self, kind: Kind, shape: Sequence[int], source: int, into: Tensor | None = None, **more: Any
    ) -> Tensor:
        self._steps.append(Step(kind, number := self._new(shape), source, **more))
        result = empty(self._frames, tuple(shape)) if into is None else into
        if self._poison:
            result.data.fill_(torch.nan)
        learnt = next((each for each in self._given.values() if each.requires_grad), None)
        if self._learning and learnt is not None and not result.requires_grad:
            Unfilled.apply(result, learnt)
        self._unfilled[id(result)] = weakref.ref(result), number
        return result

    def _run(self) -> None:
        if not self._steps:
            return
        places = self._unfilled.values()
        held = {n: tensor for reference, n in places if (tensor := reference()) is not None}
        steps, shapes, known = self._steps, tuple(self._shapes), self._given
        frames, learning = self._frames, self._learning
        self._begin()
        # A held tensor must lie on its gradient's path, for a hook or a saliency map to find it.
        for part, inputs, outputs in parts(steps, held, cut_at_held=learning):
            wanted = tuple(n for n in inputs if learning and known[n].requires_grad)
            known |= {n: held[n] if n in held else empty(frames, shapes[n]) for n in outputs}
            stretch = Stretch(part, shapes, inputs, wanted, outputs)
            with torch.set_grad_enabled(learning):
                Fill.apply(self._library, stretch, frames, *(known[n] for n in inputs + outputs))


_COVERED: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: Deferring.conv2d,
    functional.max_pool2d: Deferring.max_pool2d,
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), Deferring.relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), Deferring.relu_),
    **dict.fromkeys((torch.add, Tensor.add), Deferring.add),
    Tensor.add_: Deferring.add_,
}


def _pooled(side: int, padding: int, ceil: bool) -> int:
    """As in torch, no window starts in the padding beyond the end."""
    count = (side + 2 * padding - 3 + ceil) // 2 + 1
    return count - (2 * (count - 1) >= side + padding)


def _is_plain(tensor: Any, dimensions: int = 4) -> bool:
    """Whether it is fp32 in this process's memory, and not something that only acts like that."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.layout, tensor.dim())
        == (torch.float32, torch.strided, dimensions)
        and tensor.is_cpu
        and tensor.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


def _is_picture(tensor: Any) -> bool:
    return (
        _is_plain(tensor)
        and tensor.shape[1] % SIDE == 0
        and tensor.is_contiguous(memory_format=torch.channels_last)
    )


def _pair(given: Any) -> tuple[Any, ...]:
    sizes = tuple(given) if isinstance(given, list | tuple) else (given,)
    return sizes * 2 if len(sizes) == 1 else sizes
