"""Weight sharing that makes a network equivariant to a left-right flip (van der Pol et al., 2020).

Each unit has a partner whose job is the same in the mirrored frame: unit i of n is paired with unit
n - 1 - i. A layer computes with the mean of its weights and its partners' mirrored weights. Biases
are not shared, so the network can still tell left from right where a game needs it to.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

MOVES = 9  # Procgen's moves are a 3 × 3 grid whose rows are left, neither and right.
_INITIAL_GAIN = 2**0.5  # The mean of two weights would otherwise start at half the variance.


class Partners(NamedTuple):
    """In the mirrored frame, feature i has the value of feature `indices[i]`, times `signs[i]`.

    A sign of 0 marks a feature that has no known partner, and whose weights are not shared.
    """

    indices: Tensor
    signs: Tensor

    @classmethod
    def of(cls, indices: Tensor) -> "Partners":
        return cls(indices, torch.ones(len(indices)))

    @classmethod
    def reversed(cls, size: int) -> "Partners":
        return cls.of(torch.arange(size).flip(0))

    @classmethod
    def unshared(cls, size: int) -> "Partners":
        return cls(torch.arange(size), torch.zeros(size))


def concatenate(*parts: Partners) -> Partners:
    """Return the partners of several vectors' features, once the vectors are concatenated."""
    indices: list[Tensor] = []
    for part in parts:
        indices.append(part.indices + sum(map(len, indices)))
    return Partners(torch.cat(indices), torch.cat([part.signs for part in parts]))


def action_partners(num_actions: int) -> Partners:
    moves = torch.arange(MOVES).reshape(3, 3).flip(0).flatten()
    return Partners.of(torch.cat([moves, torch.arange(MOVES, num_actions)]))


class MirroredConv2d(nn.Conv2d):
    mirrored_axes: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.lerp(self.weight.flip(self.mirrored_axes), 0.5)
        return self._conv_forward(input, weight, self.bias)


class MirroredLinear(nn.Linear):
    partner_rows: Tensor
    partner_columns: Tensor
    own_factors: Tensor
    partner_factors: Tensor

    def forward(self, input: Tensor) -> Tensor:
        rows, columns = self.partner_rows, self.partner_columns
        mirrored = self.weight.index_select(0, rows).index_select(1, columns)
        weight = (self.weight * self.own_factors).addcmul(mirrored, self.partner_factors)
        return functional.linear(input, weight, self.bias)


@torch.no_grad()
def share_convolutions(stages: nn.Module) -> None:
    """Make every convolution share its filters. The first one reads the image."""
    convolutions: list[Any] = [each for each in stages.modules() if isinstance(each, nn.Conv2d)]
    for layer in convolutions:
        layer.__class__ = MirroredConv2d  # In place, so that the weights keep their names.
        layer.weight *= _INITIAL_GAIN
        # The axes are output channels, input channels and columns. Mirroring an image does not
        # reorder its channels, so the first convolution keeps its input axis.
        layer.mirrored_axes = (0, 3) if layer is convolutions[0] else (0, 1, 3)


@torch.no_grad()
def share_linear(layer: nn.Linear, inputs: Partners, outputs: Partners) -> None:
    layer.__class__ = MirroredLinear
    layer.weight[:, inputs.signs != 0] *= _INITIAL_GAIN
    buffers = {
        "partner_rows": outputs.indices,
        "partner_columns": inputs.indices,
        "own_factors": 1 - inputs.signs.abs() / 2,
        "partner_factors": inputs.signs / 2,
    }
    for name, buffer in buffers.items():
        layer.register_buffer(name, buffer, persistent=False)
