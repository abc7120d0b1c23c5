"""Convert an observation to network inputs: one float image, and a vector per non-image part."""

import math
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from procgen_kit.learning.frames import normalise_frames


class Inputs:
    """Concatenates the images of a `Dict` or frame stack by channel. Other parts become vectors."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.spaces = tree.flatten(_nested(space))
        images = [each.shape for each in self.spaces if len(each.shape) >= 3]
        sizes = {shape[-3:-1] for shape in images}
        if len(sizes) != 1:
            raise ValueError(
                f"this model takes [height, width, channels] images of one size, not {space}. "
                "Change the wrappers, or use a model of your own."
            )
        (size,) = sizes
        self.image_shape = (sum(map(math.prod, images)) // math.prod(size), *size)
        self.vector_size = sum(spaces.flatdim(s) for s in self.spaces if len(s.shape) < 3)
        self.scales = [_scale(each) for each in self.spaces]

    def __call__(
        self, observations: Any, centre_gain: float | Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the image [B, C, H, W] and the vectors. Bounded inputs are scaled to within ±1.

        With `centre_gain`, each channel of the image is centred, then multiplied by that gain.
        A tensor [C] has one gain for each channel.
        """
        images: list[Tensor] = []
        vectors = []
        parts = tree.flatten(observations)
        for x, space, scale in zip(parts, self.spaces, self.scales, strict=True):
            if isinstance(space, spaces.Discrete):
                vectors.append(functional.one_hot(x.long(), int(space.n)).float())
            elif x.dim() < 4:
                vectors.append(x.reshape(len(x), -1).float() / scale)
            else:
                frames = x.movedim((-3, -2), (1, 2)).flatten(3)
                gain = 1 if centre_gain is None else centre_gain
                if isinstance(gain, Tensor):
                    first_channel = sum(image.shape[1] for image in images)
                    gain = gain.narrow(0, first_channel, frames.shape[3])
                images.append(normalise_frames(frames, gain / scale, centre_gain is not None))
        return torch.cat(images, dim=1) if len(images) > 1 else images[0], vectors


def _nested(space: spaces.Space[Any]) -> Any:
    return {k: _nested(s) for k, s in space.items()} if isinstance(space, spaces.Dict) else space


def _scale(space: Any) -> float:
    """Return the largest magnitude that `space` allows (255 for frames), or 1 if unbounded."""
    bounds = np.abs(np.array([space.low, space.high], float)) if hasattr(space, "low") else [1]
    return float(np.max(bounds)) if 0 < np.max(bounds) < 1e30 else 1.0
