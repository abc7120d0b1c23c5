"""From any observation to what a network takes: one float picture, and perhaps a vector."""

import math
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional


class Inputs:
    """The pictures of a `Dict` or a stack are joined by their channels. The rest is the vector."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.spaces = tree.flatten(_nested(space))
        pictures = [each.shape for each in self.spaces if len(each.shape) >= 3]
        sizes = {shape[-3:-1] for shape in pictures}
        if len(sizes) != 1:
            raise ValueError(
                f"this model takes [height, width, channels] pictures of one size, not {space}. "
                "Change the wrappers, or use a model of your own."
            )
        (size,) = sizes
        self.picture_shape = (sum(map(math.prod, pictures)) // math.prod(size), *size)
        self.vector_size = sum(spaces.flatdim(s) for s in self.spaces if len(s.shape) < 3)
        self.scales = [_scale(each) for each in self.spaces]

    def __call__(self, observations: Any) -> tuple[Tensor, list[Tensor]]:
        """The picture [B, C, H, W], and the vector's parts. All are within ±1, if bounded."""
        pictures, vectors = [], []
        for x, space, scale in zip(
            tree.flatten(observations), self.spaces, self.scales, strict=True
        ):
            if isinstance(space, spaces.Discrete):
                vectors.append(functional.one_hot(x.long(), int(space.n)).float())
            elif x.dim() < 4:
                vectors.append(x.reshape(len(x), -1).float() / scale)
            else:
                pictures.append(x.movedim((-3, -2), (1, 2)).flatten(3).float() / scale)
        picture = torch.cat(pictures, dim=3) if len(pictures) > 1 else pictures[0]
        return picture.permute(0, 3, 1, 2), vectors  # No copy: in memory, the channels stay last.


def _nested(space: spaces.Space[Any]) -> Any:
    return {k: _nested(s) for k, s in space.items()} if isinstance(space, spaces.Dict) else space


def _scale(space: Any) -> float:
    """The largest value that the space allows: 255 for frames."""
    bounds = np.abs(np.array([space.low, space.high], float)) if hasattr(space, "low") else [1]
    return float(np.max(bounds)) if 0 < np.max(bounds) < 1e30 else 1.0
