"""Count, on any device, the kernels that torch code would launch on a GPU, and its peak memory."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_WITHOUT_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "lift_fresh", "_local_scalar_dense"),
}
_ON_TENSOR_CORES = {"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"}
_HALF_PRECISION = (torch.float16, torch.bfloat16)


def tensors_in(structure: Any) -> list[Tensor]:
    return [each for each in tree_leaves(structure) if isinstance(each, Tensor)]


def count_launches(operation: Any, arguments: Sequence[Any]) -> int:
    """Return the kernel launches of an ATen operation: usually 1, though cuDNN may use more."""
    name = operation.overloadpacket.__name__
    changes_only_metadata = operation.is_view or torch.Tag.inplace_view in operation.tags
    if changes_only_metadata or name in _WITHOUT_KERNEL or operation.namespace != "aten":
        return 0
    if not name.startswith("_foreach_"):
        return 1
    # CUDA runs a list of tensors in one kernel only if the operands of each have the same layout.
    lists = [each for each in arguments if isinstance(each, list) and tensors_in(each)]
    fused = all(len(set(map(_layout, operands))) == 1 for operands in zip(*lists, strict=True))
    return 1 if fused else len(lists[0])


def _layout(tensor: Tensor) -> tuple[int, ...]:
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def run_operation(operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Run an ATen operation. On a CPU, 16-bit products are summed in fp32, as on tensor cores.

    Most CPUs have no 16-bit arithmetic, and torch's substitute is many times slower than this.
    """
    if operation.overloadpacket.__name__ in _ON_TENSOR_CORES:
        first = arguments[0]
        if first.is_cpu and first.dtype in _HALF_PRECISION:
            result = operation(*tree_map_only(Tensor, Tensor.float, arguments), **keywords)
            return tree_map_only(Tensor, lambda each: each.to(first.dtype), result)
    return operation(*arguments, **keywords)


class OperationCounter(TorchDispatchMode):
    """A context manager that measures the torch operations that run inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0
        self.launches = 0
        self.seconds = 0.0
        """This thread's CPU time in the operations' arithmetic, and in counting them."""
        self.peak_bytes = 0
        """The most memory held at once by the tensors that the operations made."""
        self._live_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = time.thread_time()
        result = run_operation(func, args, kwargs or {})
        self.operations += 1
        self.launches += count_launches(func, args)
        existing = {each.untyped_storage() for each in tensors_in((args, kwargs))}
        for storage in {each.untyped_storage() for each in tensors_in(result)} - existing:
            self._add_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        self.seconds += time.thread_time() - began
        return result

    def _add_bytes(self, count: int) -> None:
        self._live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
