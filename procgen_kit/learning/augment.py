"""Apply augmentations to observations of any dtype and layout, by converting them to images."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from evaluator.documents.errors import Failure

Augmentation = Callable[[Tensor], Tensor]
"""Maps float images [B, C, H, W] with values in 0..1 to images of the same shape."""


@torch.no_grad()
def augment_observations(
    observations: Any, space: gymnasium.Space[Any], augmentations: Sequence[Augmentation]
) -> Any:
    """Return `observations` with each image augmented, in its original dtype and value range."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {
            key: augment_observations(observations[key], s, augmentations)
            for key, s in space.items()
        }
    if not (augmentations and isinstance(space, gymnasium.spaces.Box) and len(space.shape) >= 3):
        return observations
    low, high = float(space.low.min()), float(space.high.max())
    bounded = np.isfinite([low, high]).all()
    low, high = (low, high) if bounded else (0, 1)

    moved = observations.movedim((-3, -2), (1, 2))  # Stacked frames become extra channels.
    images = (moved.flatten(3).permute(0, 3, 1, 2).float() - low) / (high - low)
    for augmentation in augmentations:
        shape, images = images.shape, augmentation(images)
        if getattr(images, "shape", None) != shape:
            name = getattr(getattr(augmentation, "func", augmentation), "__name__", "")
            raise Failure(f"the augmentation {name} should return a tensor shaped {tuple(shape)}.")
    images = (images.clamp(0, 1) if bounded else images) * (high - low) + low
    if not observations.is_floating_point():
        images = images.round()
    result = images.to(observations.dtype).permute(0, 2, 3, 1).reshape(moved.shape)
    return result.movedim((1, 2), (-3, -2)).contiguous()
