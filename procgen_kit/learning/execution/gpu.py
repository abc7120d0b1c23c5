"""GPU support: asynchronous transfers, fp16 loss scaling without a host sync, and CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
import tree
from torch import Tensor, nn

_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def to_device(array: Any, device: torch.device) -> Tensor:
    """Return `array` as a tensor: with no copy on a CPU, and through pinned memory on a GPU."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


class LossScaler:
    """Scales the loss so that small gradients stay within fp16's range (Micikevicius et al., 2018).

    `GradScaler.step` would have to wrap the optimiser's step, which the policy owns, and would
    synchronise to decide whether to skip the step. This class zeroes overflowed gradients instead.
    """

    def __init__(self, model: nn.Module, device: torch.device, enabled: bool) -> None:
        self._model, self._scaler = model, torch.amp.GradScaler(device.type, enabled=enabled)

    def scale(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def unscale_gradients(self) -> None:
        if not self._scaler.is_enabled():
            return
        weights = list(self._model.parameters())
        self._scaler.unscale_(torch.optim.Optimizer(weights, {}))
        self._scaler.update()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        finite = nn.utils.get_total_norm(gradients).isfinite()
        # Multiply the gradients' bits as integers, by 1 or 0. As floats, NaN × 0 would stay NaN.
        bits = [each.view(_INTEGERS_BY_SIZE[each.itemsize]) for each in gradients]
        torch._foreach_mul_(bits, finite.int())


class CudaGraph:
    """A forward pass captured as a CUDA graph, which replays all of its kernels in one launch.

    The graph reads the weights' own memory, so it sees every in-place update to them.
    """

    def __init__(self, run: Callable[[Any], Tensor], inputs: Any) -> None:
        self._inputs = tree.map_structure(Tensor.clone, inputs)
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(3):  # Warm up: cuDNN must choose its kernels before the capture.
                run(self._inputs)
        torch.cuda.current_stream().wait_stream(side_stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = run(self._inputs)

    def accepts(self, inputs: Any) -> bool:
        return _signature(inputs) == _signature(self._inputs)

    def replay(self, inputs: Any) -> Tensor:
        """Run the graph on `inputs`. The next call overwrites the returned tensor."""
        for static, new in zip(tree.flatten(self._inputs), tree.flatten(inputs), strict=True):
            static.copy_(new)
        self._graph.replay()
        return self._output


def _signature(inputs: Any) -> list[Any]:
    return [(path, each.shape, each.dtype) for path, each in tree.flatten_with_path(inputs)]
