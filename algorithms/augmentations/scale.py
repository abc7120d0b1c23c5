"""Randomly zoom each image in or out."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from procgen_kit.plugins.catalogue import register_augmentation


def scale(images: Tensor, most: Annotated[float, Field(ge=0, lt=1)] = 0.1) -> Tensor:
    """Zoom about the centre (the agent, in scrolling games), to show 1 ± `most` of each side."""
    factors = images.new_empty(len(images), 1, 1).uniform_(1 - most, 1 + most)
    zoom = factors * torch.eye(2, 3, device=images.device)
    grid = functional.affine_grid(zoom, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


register_augmentation("scale", scale)
