"""Convert a model's weights to 16 bits in one operation, where autocast needs one for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class WeightCasts:
    """16-bit copies of the weights of plain linear and convolutional layers, for acting.

    The copies are refreshed before every pass, so they follow any update, even in a CUDA graph.
    A layer's `weight` and `bias` attributes are always its own fp32 parameters.
    """

    @torch.inference_mode(False)  # Or a later pass outside inference mode could not refresh them.
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        layers = [each for each in model.modules() if type(each) in (nn.Linear, nn.Conv2d)]
        layers = [layer for layer in layers if "forward" not in vars(layer)]
        self._forwards = {layer: partial(self._forward, layer) for layer in layers}
        self._copies: dict[Tensor, Tensor] = {
            weight: torch.empty_like(weight, dtype=dtype)
            for layer in layers
            for weight in layer.parameters(recurse=False)
            if weight.dtype == torch.float32
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make the layers use the copies, in a pass that needs no gradients."""
        if self._copies:
            torch._foreach_copy_([*self._copies.values()], [*self._copies])
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]

    def _forward(self, layer: Any, input: Tensor) -> Tensor:
        weight, bias = layer.weight, layer.bias
        if _autocast_dtype(input) == self._dtype and not torch.is_grad_enabled():
            weight, bias = self._copies.get(weight, weight), self._copies.get(bias, bias)
        if isinstance(layer, nn.Linear):
            return functional.linear(input, weight, bias)
        return layer._conv_forward(input, weight, bias)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the type that autocast would convert `tensor` to. A model may turn autocast off."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
