"""Randomly vary each image's brightness, contrast, saturation and tint."""

import torch
from torch import Tensor

from algorithms.augmentations.frames import by_frame
from procgen_kit.experiment.settings import Fraction
from procgen_kit.plugins.catalogue import register_augmentation


def colour_jitter(
    images: Tensor,
    brightness: Fraction = 0.2,
    contrast: Fraction = 0.2,
    saturation: Fraction = 0.2,
    tint: Fraction = 0.1,
    grey: bool = False,
) -> Tensor:
    """Scale each property by a random factor within 1 ± the option of the same name."""
    x = by_frame(images, grey)

    def factor(strength: float, count: int = 1) -> Tensor:
        return x.new_empty(len(x), 1, count, 1, 1).uniform_(1 - strength, 1 + strength)

    x = x * (factor(brightness) * factor(tint, x.shape[2]))
    x = torch.lerp(x.mean((1, 2, 3, 4), keepdim=True), x, factor(contrast))
    x = torch.lerp(x.mean(2, keepdim=True), x, factor(saturation))
    return x.flatten(1, 2)


register_augmentation("colour_jitter", colour_jitter)
