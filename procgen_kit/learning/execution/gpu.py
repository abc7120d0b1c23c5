"""What a GPU needs to be kept busy. Nothing here makes the host wait for it."""

from collections.abc import Callable
from typing import Any

import torch
import tree
from torch import Tensor, nn


def to_device(array: Any, device: torch.device) -> Tensor:
    """Of the same type. No copy is made for a CPU, and a GPU fetches its own from pinned memory."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


class LossScale:
    """Keeps small gradients within fp16's range (Micikevicius et al., 2018).

    The usual way wraps the optimiser's step, which is the policy's own, and waits for the device
    to learn whether to skip it. Here a gradient that overflowed is made zero instead.
    """

    def __init__(self, model: nn.Module, device: torch.device, enabled: bool) -> None:
        self._model, self._scaler = model, torch.amp.GradScaler(device.type, enabled=enabled)

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def unscale_gradients(self) -> None:
        if not self._scaler.is_enabled():
            return
        weights = list(self._model.parameters())
        self._scaler.unscale_(torch.optim.Optimizer(weights, {}))
        self._scaler.update()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        overflowed = ~nn.utils.get_total_norm(gradients).isfinite()
        for gradient in gradients:
            gradient.masked_fill_(overflowed, 0)


class Graph:
    """A pass recorded as a CUDA graph, which replays all of its kernels in one launch.

    It reads the weights where they lie, so it follows any update that is made in place.
    """

    def __init__(self, run: Callable[[Any], Tensor], inputs: Any) -> None:
        self._inputs = tree.map_structure(Tensor.clone, inputs)
        aside = torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            for _ in range(3):  # cuDNN must have chosen its kernels before the recording.
                run(self._inputs)
        torch.cuda.current_stream().wait_stream(aside)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._output = run(self._inputs)

    def fits(self, inputs: Any) -> bool:
        return _form(inputs) == _form(self._inputs)

    def replay(self, inputs: Any) -> Tensor:
        """The output is lent until the next call."""
        for own, given in zip(tree.flatten(self._inputs), tree.flatten(inputs), strict=True):
            own.copy_(given)
        self._graph.replay()
        return self._output


def _form(inputs: Any) -> list[Any]:
    return [(path, each.shape, each.dtype) for path, each in tree.flatten_with_path(inputs)]
