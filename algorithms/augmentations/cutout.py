"""Hide a rectangle (DeVries and Taylor, 2017)."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from algorithms.augmentations.frames import by_frame
from procgen_kit.plugins.catalogue import register_augmentation


def cutout(
    pictures: Tensor, most: PositiveInt = 22, coloured: bool = True, grey: bool = False
) -> Tensor:
    """Each side is from 1 to `most` pixels. It is filled with one random colour, or with zeros."""
    count, _, height, width = pictures.shape
    device = pictures.device

    def span(side: int) -> Tensor:
        length = torch.randint(1, min(most, side) + 1, (count, 1), device=device)
        start = (torch.rand(count, 1, device=device) * (side - length + 1)).floor()
        places = torch.arange(side, device=device)
        return (start <= places) & (places < start + length)

    hidden = span(height)[:, None, :, None] & span(width)[:, None, None, :]
    frames, colours = by_frame(pictures, grey).shape[1:3]
    fill = torch.rand(count, colours, 1, 1, device=device).repeat(1, frames, 1, 1)
    return torch.where(hidden, fill * coloured, pictures)


register_augmentation("cutout", cutout)
