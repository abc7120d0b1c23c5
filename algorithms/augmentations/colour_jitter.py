"""Vary brightness, contrast, saturation and tint."""

import torch
from torch import Tensor

from algorithms.augmentations.frames import by_frame
from procgen_kit.experiment.settings import Fraction
from procgen_kit.plugins.catalogue import register_augmentation


def colour_jitter(
    pictures: Tensor,
    brightness: Fraction = 0.2,
    contrast: Fraction = 0.2,
    saturation: Fraction = 0.2,
    tint: Fraction = 0.1,
    grey: bool = False,
) -> Tensor:
    """Each is scaled by up to 1 ± its option."""
    x = by_frame(pictures, grey)

    def factor(most: float, count: int = 1) -> Tensor:
        return x.new_empty(len(x), 1, count, 1, 1).uniform_(1 - most, 1 + most)

    x = x * (factor(brightness) * factor(tint, x.shape[2]))
    x = torch.lerp(x.mean((1, 2, 3, 4), keepdim=True), x, factor(contrast))
    x = torch.lerp(x.mean(2, keepdim=True), x, factor(saturation))
    return x.flatten(1, 2)


register_augmentation("colour_jitter", colour_jitter)
