"""Zoom in or out."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from procgen_kit.plugins.catalogue import register_augmentation


def scale(pictures: Tensor, most: Annotated[float, Field(ge=0, lt=1)] = 0.1) -> Tensor:
    """About the centre, where most games keep the agent, so that 1 ± `most` of each side shows."""
    shown = pictures.new_empty(len(pictures), 1, 1).uniform_(1 - most, 1 + most)
    zoom = shown * torch.eye(2, 3, device=pictures.device)
    grid = functional.affine_grid(zoom, list(pictures.shape), align_corners=False)
    return functional.grid_sample(pictures, grid, padding_mode="border", align_corners=False)


register_augmentation("scale", scale)
