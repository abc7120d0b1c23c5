"""Mirror images left to right, and swap the actions that move left and right."""

import torch
from torch import Tensor

from procgen_kit.experiment.settings import Fraction
from procgen_kit.plugins.catalogue import register_augmentation


def mirror(images: Tensor, share: Fraction = 0.5) -> tuple[Tensor, Tensor]:
    """Mirror each image with probability `share`. Also return what each movement action becomes."""
    chosen = torch.rand(len(images), 1, device=images.device) < share
    # Procgen's nine moves are a grid: its rows are left, neither and right.
    moves = torch.arange(9, device=images.device)
    action_map = torch.where(chosen, moves.reshape(3, 3).flip(0).flatten(), moves)
    return torch.where(chosen[:, :, None, None], images.flip(3), images), action_map


register_augmentation("mirror", mirror)
