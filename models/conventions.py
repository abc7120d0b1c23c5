"""Options where PyTorch's and TensorFlow's conventions differ. Our defaults are TensorFlow's."""

import math
from typing import Annotated, Literal

from procgen_kit.experiment.options import Options
from procgen_kit.experiment.settings import AnyCase


class Conventions(Options):
    """Initialisation and flattening options. docs/tensorflow.md explains each of them."""

    initializer: Annotated[Literal["glorot", "he", "orthogonal", "torch"], AnyCase] = "glorot"
    bias: Annotated[Literal["zero", "random"], AnyCase] = "zero"
    flatten: Annotated[Literal["channels_last", "channels_first"], AnyCase] = "channels_last"

    def weight_bound(self, fan_in: int, fan_out: int) -> float:
        """Return b, to initialise weights from U(-b, b). `orthogonal` uses a gain of √2 instead."""
        variances = {"glorot": 2 / (fan_in + fan_out), "he": 2 / fan_in, "torch": 1 / (3 * fan_in)}
        return math.sqrt(3 * variances[self.initializer])

    def bias_bound(self, fan_in: int) -> float:
        return 1 / math.sqrt(fan_in) if self.bias == "random" else 0.0


Padding = Annotated[Literal["same", "symmetric"], AnyCase]
"""How a stride-2 max-pool pads an even-sized axis: "same" at the end, "symmetric" at both ends."""


def is_policy(outputs: int) -> bool:
    """Whether the outputs are action logits, not DQN's 256 features, which must not start small."""
    return outputs <= 15  # Procgen has 15 actions.
