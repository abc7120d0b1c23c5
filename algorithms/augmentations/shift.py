"""Random shift (Kostrikov et al., 2020): pad each image, then crop it at a random offset."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn import functional

from procgen_kit.plugins.catalogue import register_augmentation


def shift(images: Tensor, pixels: NonNegativeInt = 4, repeat_edge: bool = True) -> Tensor:
    """Shift by up to `pixels` on each axis. Pad with edge pixels if `repeat_edge`, else zeros."""
    count, _, height, width = images.shape
    device = images.device
    padded = functional.pad(images, [pixels] * 4, "replicate" if repeat_edge else "constant")
    top, left = torch.randint(2 * pixels + 1, (2, count, 1, 1), device=device)
    rows = top + torch.arange(height, device=device)[:, None]
    columns = left + torch.arange(width, device=device)
    batch_index = torch.arange(count, device=device)[:, None, None]
    return padded.permute(0, 2, 3, 1)[batch_index, rows, columns].permute(0, 3, 1, 2)


register_augmentation("shift", shift)
