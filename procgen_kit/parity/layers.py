"""The convolutions and dense layers of the two models, paired, with arrays in torch's layout."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from torch import nn

from evaluator.documents.errors import Failure

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Pair:
    name: str
    """As torch has it."""
    torch: Any
    tf: Any

    @property
    def weights(self) -> list[tuple[Any, Any]]:
        """The kernels, and then any biases."""
        return list(zip(self.torch.parameters(), self.tf.trainable_weights, strict=True))


def as_in_torch(kernel: Any) -> Array:
    """From [height, width, in, out], [in, out] or [out]."""
    array = np.array(kernel)
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T


def as_in_tensorflow(weight: Any) -> Array:
    array: Array = weight.detach().numpy()
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def torch_inputs(model: nn.Module, run: Callable[[], Any]) -> dict[Any, Array]:
    """What each layer is given during `run`, in the order of their calls."""
    seen: dict[Any, Array] = {}

    def note(layer: nn.Module, given: Any) -> None:
        seen[layer] = given[0].detach().numpy().copy()

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(note))
        run()
    return seen


def tensorflow_inputs(run: Callable[[], Any]) -> dict[Any, Array]:
    seen: dict[Any, Array] = {}

    def noting(call: Any) -> Any:
        def noted(layer: Any, given: Any, *more: Any, **how: Any) -> Any:
            array = given.numpy()
            seen[layer] = array.transpose(0, 3, 1, 2) if array.ndim == 4 else array
            return call(layer, given, *more, **how)

        return noted

    with ExitStack() as stack:
        for kind in (tf.keras.layers.Conv2D, tf.keras.layers.Dense):
            stack.enter_context(mock.patch.object(kind, "__call__", noting(kind.__call__)))
        run()
    return seen


def paired(model: nn.Module, in_torch: list[Any], in_tensorflow: list[Any]) -> list[Pair]:
    """Each of torch's layers, with the first of TensorFlow's that is left and has its shapes."""
    names = {layer: name.removeprefix("network.") for name, layer in model.named_modules()}
    pairs, left = [], list(in_tensorflow)
    for layer in in_torch:
        shapes = [tuple(weight.shape) for weight in layer.parameters()]
        alike = [o for o in left if [as_in_torch(w).shape for w in o.trainable_weights] == shapes]
        if not alike:
            raise Failure(f"The TensorFlow model has no layer shaped as {names[layer]}: {shapes}.")
        left.remove(alike[0])
        pairs.append(Pair(names[layer], layer, alike[0]))
    if left:
        raise Failure(f"The torch model has no layer shaped as TensorFlow's {left[0].name}.")
    return pairs
