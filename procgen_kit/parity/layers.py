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
    name: str  # The layer's name in the torch model.
    torch: Any
    tf: Any

    @property
    def weights(self) -> list[tuple[Any, Any]]:
        """The (torch, TensorFlow) pair of kernels, followed by the pair of biases, if any."""
        return list(zip(self.torch.parameters(), self.tf.trainable_weights, strict=True))


def to_torch_layout(kernel: Any) -> Array:
    """Transpose a [height, width, in, out], [in, out] or [out] array to torch's layout."""
    array = np.array(kernel)
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T


def to_tf_layout(weight: Any) -> Array:
    array: Array = weight.detach().numpy()
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def torch_inputs(model: nn.Module, run: Callable[[], Any]) -> dict[Any, Array]:
    """Return the input of each convolution and dense layer during `run`, in call order."""
    seen: dict[Any, Array] = {}

    def record(layer: nn.Module, inputs: Any) -> None:
        seen[layer] = inputs[0].detach().numpy().copy()

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                stack.enter_context(layer.register_forward_pre_hook(record))
        run()
    return seen


def tensorflow_inputs(run: Callable[[], Any]) -> dict[Any, Array]:
    seen: dict[Any, Array] = {}

    def recording(call: Any) -> Any:
        def wrapper(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            array = inputs.numpy()
            seen[layer] = array.transpose(0, 3, 1, 2) if array.ndim == 4 else array
            return call(layer, inputs, *args, **kwargs)

        return wrapper

    with ExitStack() as stack:
        for layer_class in (tf.keras.layers.Conv2D, tf.keras.layers.Dense):
            stack.enter_context(mock.patch.object(layer_class, "__call__", recording(layer_class.__call__)))
        run()
    return seen


def pair_layers(model: nn.Module, in_torch: list[Any], in_tensorflow: list[Any]) -> list[Pair]:
    """Pair each torch layer with the first unpaired TensorFlow layer of the same weight shapes."""
    names = {layer: name.removeprefix("network.") for name, layer in model.named_modules()}
    pairs = []
    left = list(in_tensorflow)
    for layer in in_torch:
        shapes = [tuple(weight.shape) for weight in layer.parameters()]
        alike = [o for o in left if [to_torch_layout(w).shape for w in o.trainable_weights] == shapes]
        if not alike:
            raise Failure(f"The TensorFlow model has no layer to match {names[layer]}: {shapes}.")
        left.remove(alike[0])
        pairs.append(Pair(names[layer], layer, alike[0]))
    if left:
        raise Failure(f"The torch model has no layer to match TensorFlow's {left[0].name}.")
    return pairs
