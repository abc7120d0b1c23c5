"""Run augmentations on observations of any type, so that each need only know one."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from evaluator.documents.errors import Failure

Augmentation = Callable[[Tensor], Tensor]
"""From float pictures [B, C, H, W] in 0..1 to others of that shape."""


@torch.no_grad()
def augment_observations(
    observations: Any, space: gymnasium.Space[Any], augmentations: Sequence[Augmentation]
) -> Any:
    """`observations` with each picture augmented, in the type and the range that it had."""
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

    joined = observations.movedim((-3, -2), (1, 2))  # A stack's frames, beside their channels.
    pictures = (joined.flatten(3).permute(0, 3, 1, 2).float() - low) / (high - low)
    for augmentation in augmentations:
        shape, pictures = pictures.shape, augmentation(pictures)
        if getattr(pictures, "shape", None) != shape:
            name = getattr(getattr(augmentation, "func", augmentation), "__name__", "")
            raise Failure(f"the augmentation {name} should return a tensor shaped {tuple(shape)}.")
    pictures = (pictures.clamp(0, 1) if bounded else pictures) * (high - low) + low
    if not observations.is_floating_point():
        pictures = pictures.round()
    result = pictures.to(observations.dtype).permute(0, 2, 3, 1).reshape(joined.shape)
    return result.movedim((1, 2), (-3, -2)).contiguous()
