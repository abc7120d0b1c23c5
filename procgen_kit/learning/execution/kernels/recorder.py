"""Record a model's convolutions, max-pools and elementwise steps, to run on the CPU kernels.

Inside `with OperationRecorder(...)`, every torch call is intercepted. A supported call is recorded
and returns a placeholder: a tensor whose values are not yet computed. Any other call, except a
shape, dtype or device query or some arithmetic on weights, first runs the recorded operations,
filling the placeholders in use.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from procgen_kit.learning.execution.kernels import operations
from procgen_kit.learning.execution.kernels.library import KernelError
from procgen_kit.learning.execution.kernels.operations import BLOCK, NONE, Operation, OpType, Shape
from procgen_kit.learning.execution.kernels.subgraph import FusedSubgraph, Subgraph, empty
from procgen_kit.learning.frames import normalise_frames

_MAX_CHANNELS = 512  # With more, the Winograd-transformed filters do not fit in the CPU's cache.
_LAYOUT = torch.channels_last
_METADATA_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(Tensor.size, Tensor.dim),
}
# A layer may compute its filters with these calls. They modify no tensor, so they need a flush only
# if they read a placeholder. Skipping the flush keeps neighbouring layers in one subgraph.
_WEIGHT_ARITHMETIC = {Tensor.flip, Tensor.lerp}


def supports_weight(weight: Tensor) -> bool:
    outputs, inputs, *window = weight.shape
    return window == [3, 3] and outputs % BLOCK == 0 and max(inputs, outputs) <= _MAX_CHANNELS


class Placeholder(torch.autograd.Function):
    """A placeholder's `grad_fn` until it is filled. Raises an error rather than lose a gradient.

    Gradients arrive here only via calls that the recorder cannot see: TorchScript or a `Function`.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, trainable: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:
        if gradient is not None:
            raise KernelError("a feature map is passed to an autograd.Function or TorchScript")
        return None, None


class OperationRecorder(TorchFunctionMode):
    def __init__(self, library: ctypes.CDLL, poison: bool = False) -> None:
        """A placeholder's first value is NaN, which exposes code that reads it too early.

        With `poison`, all its values are, which takes longer.
        """
        super().__init__()
        self._library, self._poison = library, poison
        self._reset()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _WEIGHT_ARITHMETIC:
            if any(map(self._placeholder_id, (*args, *kwargs.values()))):
                self._flush()
        elif func not in _METADATA_QUERIES:
            handler = _HANDLERS.get(func)
            if handler and _is_eager() and (result := handler(self, *args, **kwargs)) is not None:
                return result
            self._flush()
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._flush()

    def normalise_frames(self, frames: Tensor, scale: Any, centre: bool) -> Tensor | None:
        if not _is_plain(frames, dtype=torch.uint8) or getattr(scale, "requires_grad", False):
            return None
        _, height, width, channels = frames.shape
        if width * channels > operations.MAX_ROW_FLOATS:
            return None
        source = self._feature_map_id(frames.contiguous().permute(0, 3, 1, 2))
        scales = torch.as_tensor(scale, dtype=torch.float32, device="cpu").expand(channels)
        scale_id = self._add_input(scales.contiguous(), scales.shape)
        shape = channels, height, width
        return self._record(OpType.NORMALISE, shape, source, weight=scale_id, centre=centre)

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
        supported = _pair(stride) == _pair(dilation) == (1, 1) and groups == 1
        if not (supported and _pair(padding) in ((1, 1), ("same", "same"))):
            return None
        if not (_is_plain(input) and _is_plain(weight) and supports_weight(weight)):
            return None
        (_, inputs, height, width), outputs = input.shape, weight.shape[0]
        if weight.shape[1] != inputs or width * max(inputs, outputs) > operations.MAX_ROW_FLOATS:
            return None
        bias_ok = bias is None or (_is_plain(bias, 1) and bias.shape == (outputs,))
        if not bias_ok or (inputs % BLOCK and input.requires_grad) or self._placeholder_id(weight):
            return None
        source = self._feature_map_id(input.contiguous(memory_format=_LAYOUT))
        weight_id = self._add_input(weight.contiguous(memory_format=_LAYOUT), weight.shape)
        bias_id = NONE if bias is None else self._add_input(bias.contiguous(), bias.shape)
        shape = outputs, height, width
        return self._record(OpType.CONV, shape, source, weight=weight_id, bias=bias_id)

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
        window = _pair(kernel_size), _pair(stride), _pair(dilation)
        supported = window == ((3, 3), (2, 2), (1, 1)) and not return_indices
        if not (supported and _is_feature_map(input) and set(_pair(padding)) <= {0, 1}):
            return None
        (_, channels, height, width), (top, left) = input.shape, _pair(padding)
        if min(height, width) < 3:
            return None
        size = _pooled_size(height, top, ceil_mode), _pooled_size(width, left, ceil_mode)
        shape, source = (channels, *size), self._feature_map_id(input)
        argmax = self._new_id(shape)
        return self._record(OpType.POOL, shape, source, argmax=argmax, top=top, left=left)

    def relu(self, input: Tensor, inplace: bool = False) -> Tensor | None:
        if not _is_feature_map(input) or (inplace and not self._can_overwrite(input)):
            return None
        source, into = self._feature_map_id(input), input if inplace else None
        return self._record(OpType.ELEMENTWISE, input.shape[1:], source, into, relu_mask=source)

    def relu_(self, input: Tensor) -> Tensor | None:
        return self.relu(input, inplace=True)

    def add(self, input: Any, other: Any, *, inplace: bool = False, **extra: Any) -> Tensor | None:
        if extra or not (_is_feature_map(input) and _is_feature_map(other)):
            return None
        if input.shape != other.shape or (inplace and not self._can_overwrite(input)):
            return None
        source, into = self._feature_map_id(input), input if inplace else None
        skip = self._feature_map_id(other)
        return self._record(OpType.ELEMENTWISE, input.shape[1:], source, into, skip=skip)

    def add_(self, input: Any, other: Any, **extra: Any) -> Tensor | None:
        return self.add(input, other, inplace=True, **extra)

    def _reset(self) -> None:
        self._ops: list[Operation] = []
        self._shapes: list[Shape] = []
        self._inputs: dict[int, Tensor] = {}
        self._placeholders: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._frames, self._grad_enabled = 0, False

    def _placeholder_id(self, tensor: Tensor) -> int | None:
        """Return a placeholder's id, which is never 0 (an input's), or None for other tensors."""
        reference, tensor_id = self._placeholders.get(id(tensor), (None, None))
        return tensor_id if reference and reference() is tensor else None

    def _can_overwrite(self, tensor: Tensor) -> bool:
        return bool(self._placeholder_id(tensor)) and self._grad_enabled == torch.is_grad_enabled()

    def _feature_map_id(self, tensor: Tensor) -> int:
        conditions = tensor.shape[0], torch.is_grad_enabled()  # These are fixed within a subgraph.
        if conditions != (self._frames, self._grad_enabled):
            self._flush()
            self._frames, self._grad_enabled = conditions
        return self._placeholder_id(tensor) or self._add_input(tensor, tensor.shape[1:])

    def _add_input(self, tensor: Tensor, shape: Sequence[int]) -> int:
        self._inputs[tensor_id := self._new_id(shape)] = tensor
        return tensor_id

    def _new_id(self, shape: Sequence[int]) -> int:
        self._shapes.append(tuple(shape))
        return len(self._shapes) - 1

    def _record(
        self, op: OpType, shape: Sequence[int], source: int, into: Tensor | None = None, **ids: Any
    ) -> Tensor:
        self._ops.append(Operation(op, tensor_id := self._new_id(shape), source, **ids))
        result = empty(self._frames, tuple(shape)) if into is None else into
        if self._poison:
            result.data.fill_(torch.nan)
        ctypes.c_float.from_address(result.data_ptr()).value = torch.nan
        if self._grad_enabled and op is not OpType.NORMALISE and not result.requires_grad:
            trainable = next((each for each in self._inputs.values() if each.requires_grad), None)
            if trainable is not None:
                Placeholder.apply(result, trainable)
        self._placeholders[id(result)] = weakref.ref(result), tensor_id
        return result

    def _flush(self) -> None:
        if not self._ops:
            return
        references = self._placeholders.values()
        live = {n: tensor for reference, n in references if (tensor := reference()) is not None}
        ops, shapes, by_id = self._ops, tuple(self._shapes), self._inputs
        frames, grad_enabled = self._frames, self._grad_enabled
        self._reset()
        # Split at live tensors, so that a hook or a saliency map receives their true gradients.
        for part, inputs, outputs in operations.split(ops, live, cut_at_live=grad_enabled):
            need_grad = tuple(n for n in inputs if grad_enabled and by_id[n].requires_grad)
            by_id |= {n: live[n] if n in live else empty(frames, shapes[n]) for n in outputs}
            graph = Subgraph(part, shapes, inputs, need_grad, outputs)
            with torch.set_grad_enabled(grad_enabled):
                tensors = (by_id[n] for n in inputs + outputs)
                FusedSubgraph.apply(self._library, graph, frames, *tensors)


_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    normalise_frames: OperationRecorder.normalise_frames,
    torch.conv2d: OperationRecorder.conv2d,
    functional.max_pool2d: OperationRecorder.max_pool2d,
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), OperationRecorder.relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), OperationRecorder.relu_),
    **dict.fromkeys((torch.add, Tensor.add), OperationRecorder.add),
    Tensor.add_: OperationRecorder.add_,
}


def _pooled_size(side: int, padding: int, ceil: bool) -> int:
    """Return a pool's output size on one axis. As in torch, no window starts in the end padding."""
    count = (side + 2 * padding - 3 + ceil) // 2 + 1
    return count - (2 * (count - 1) >= side + padding)


def _is_eager() -> bool:
    return not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())


def _is_plain(tensor: Any, dimensions: int = 4, dtype: torch.dtype = torch.float32) -> bool:
    """Whether this is an ordinary CPU tensor: no subclass, and not an empty one."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.layout) == (dtype, torch.strided)
        and tensor.dim() == dimensions
        and tensor.is_cpu
        and tensor.numel() > 0
    )


def _is_feature_map(tensor: Any) -> bool:
    return (
        _is_plain(tensor)
        and tensor.shape[1] % BLOCK == 0
        and tensor.is_contiguous(memory_format=_LAYOUT)
    )


def _pair(value: Any) -> tuple[Any, ...]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    return sizes * 2 if len(sizes) == 1 else sizes
