"""Pad and crop, which is a shift (Kostrikov et al., 2020)."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn import functional

from procgen_kit.plugins.catalogue import register_augmentation


def shift(pictures: Tensor, pixels: NonNegativeInt = 4, repeat_edge: bool = True) -> Tensor:
    """By up to `pixels` each way. The gap is filled with the edge's colours, or with zeros."""
    count, _, height, width = pictures.shape
    device = pictures.device
    padded = functional.pad(pictures, [pixels] * 4, "replicate" if repeat_edge else "constant")
    top, left = torch.randint(2 * pixels + 1, (2, count, 1, 1), device=device)
    rows = top + torch.arange(height, device=device)[:, None]
    columns = left + torch.arange(width, device=device)
    each = torch.arange(count, device=device)[:, None, None]
    return padded.permute(0, 2, 3, 1)[each, rows, columns].permute(0, 3, 1, 2)


register_augmentation("shift", shift)
