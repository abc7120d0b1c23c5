"""Where torch and TensorFlow differ by habit. The defaults are TensorFlow's, in both."""

import math
from typing import Annotated, Literal

from procgen_kit.experiment.options import Options
from procgen_kit.experiment.settings import AnyCase


class Conventions(Options):
    """docs/tensorflow.md explains each."""

    initializer: Annotated[Literal["glorot", "he", "orthogonal", "torch"], AnyCase] = "glorot"
    bias: Annotated[Literal["zero", "random"], AnyCase] = "zero"
    flatten: Annotated[Literal["channels_last", "channels_first"], AnyCase] = "channels_last"

    def weight_bound(self, fan_in: int, fan_out: int) -> float:
        """Of the uniform draw. An orthogonal layer has none, and a gain of √2."""
        variances = {"glorot": 2 / (fan_in + fan_out), "he": 2 / fan_in, "torch": 1 / (3 * fan_in)}
        return math.sqrt(3 * variances[self.initializer])

    def bias_bound(self, fan_in: int) -> float:
        return 1 / math.sqrt(fan_in) if self.bias == "random" else 0.0


Padding = Annotated[Literal["same", "symmetric"], AnyCase]
"""Of a max-pool of stride 2. On an even side, "same" pads the end only, and "symmetric" both."""


def is_policy(outputs: int) -> bool:
    """Procgen has 15 actions. DQN asks for 256 outputs, as features, which must not start small."""
    return outputs <= 15
