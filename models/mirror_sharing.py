"""Weight sharing between left and right, so that what is learned on one side serves the other.

Each unit has a partner whose job is the same in the mirrored frame: unit i of n is paired with unit
n - 1 - i. A layer computes with the mean of its weights and its partners' mirrored weights. Biases
are not shared, so the network can still tell left from right where a game needs it to.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Partners(NamedTuple):
    """In the mirrored frame, feature i has the value of feature `index[i]`, times `sign[i]`."""

    index: Tensor
    sign: Tensor

    @classmethod
    def of(cls, index: Tensor) -> "Partners":
        return cls(index, torch.ones(len(index)))

    @classmethod
    def reversed(cls, size: int) -> "Partners":
        return cls.of(torch.arange(size).flip(0))

    @classmethod
    def unknown(cls, size: int) -> "Partners":
        """Features with no known partner. Their weights are not shared."""
        return cls(torch.arange(size), torch.zeros(size))

    def then(self, other: "Partners") -> "Partners":
        """Return the partners of the concatenation of these features and `other`'s."""
        index = torch.cat([self.index, other.index + len(self.index)])
        return Partners(index, torch.cat([self.sign, other.sign]))


def action_partners(num_actions: int) -> Partners:
    """Procgen's nine moves are a grid whose rows are left, neither and right."""
    moves = torch.arange(9).reshape(3, 3).flip(0).flatten()
    return Partners.of(torch.cat([moves, torch.arange(9, num_actions)]))


class MirroredConv2d(nn.Conv2d):
    mirrored_axes: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.lerp(self.weight.flip(self.mirrored_axes), 0.5)
        return self._conv_forward(input, weight, self.bias)


class MirroredLinear(nn.Linear):
    partner_rows: Tensor
    partner_columns: Tensor
    column_signs: Tensor

    def forward(self, input: Tensor) -> Tensor:
        mirrored = self.weight.index_select(0, self.partner_rows)
        mirrored = mirrored.index_select(1, self.partner_columns) * self.column_signs
        return functional.linear(input, self.weight.lerp(mirrored, 0.5), self.bias)


def share_convolutions(stages: nn.Module) -> None:
    """Make every convolution share its filters. The first one reads the image."""
    convolutions: list[Any] = [each for each in stages.modules() if isinstance(each, nn.Conv2d)]
    for layer in convolutions:
        _convert(layer, MirroredConv2d)
        # The axes are output channels, input channels and columns. A colour is its own partner.
        layer.mirrored_axes = (0, 3) if layer is convolutions[0] else (0, 1, 3)


def share_linear(layer: nn.Linear, inputs: Partners, outputs: Partners) -> None:
    _convert(layer, MirroredLinear)
    layer.register_buffer("partner_rows", outputs.index, persistent=False)
    layer.register_buffer("partner_columns", inputs.index, persistent=False)
    layer.register_buffer("column_signs", inputs.sign, persistent=False)


@torch.no_grad()
def _convert(layer: Any, mirrored_class: type[nn.Module]) -> None:
    """Change the layer's class in place, so that its weights keep their names."""
    layer.__class__ = mirrored_class
    layer.weight *= 2**0.5  # The mean of two weights would otherwise start at half the variance.
