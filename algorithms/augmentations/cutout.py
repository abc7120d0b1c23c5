"""Cutout (DeVries and Taylor, 2017): mask a random rectangle of each image."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from algorithms.augmentations.frames import by_frame
from procgen_kit.plugins.catalogue import register_augmentation


def cutout(
    images: Tensor, most: PositiveInt = 22, coloured: bool = True, grey: bool = False
) -> Tensor:
    """Fill a rectangle with sides of 1 to `most` pixels: a random colour if `coloured`, else 0."""
    count, _, height, width = images.shape
    device = images.device

    def span(side: int) -> Tensor:
        length = torch.randint(1, min(most, side) + 1, (count, 1), device=device)
        start = (torch.rand(count, 1, device=device) * (side - length + 1)).floor()
        positions = torch.arange(side, device=device)
        return (start <= positions) & (positions < start + length)

    mask = span(height)[:, None, :, None] & span(width)[:, None, None, :]
    frames, colours = by_frame(images, grey).shape[1:3]
    fill = torch.rand(count, colours, 1, 1, device=device).repeat(1, frames, 1, 1)
    return torch.where(mask, fill * coloured, images)


register_augmentation("cutout", cutout)
