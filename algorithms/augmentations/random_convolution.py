"""Change colours and textures, and keep shapes (Lee et al., 2020)."""

import torch
from torch import Tensor
from torch.nn import functional

from algorithms.augmentations.frames import by_frame
from procgen_kit.experiment.settings import Fraction
from procgen_kit.plugins.catalogue import register_augmentation


def random_convolution(pictures: Tensor, share: Fraction = 0.9, grey: bool = False) -> Tensor:
    """`share` of the pictures each get a 3×3 filter of their own. The rest stay as they are."""
    centred = by_frame(pictures - 0.5, grey)
    count, _, colours = centred.shape[:3]
    filters = torch.randn(count * colours, colours, 3, 3, device=pictures.device)
    filters /= (9 * colours) ** 0.5  # So that the result varies about as much as the picture.

    # Each picture is a group of one convolution's channels, and its frames are the batch.
    frames = centred.transpose(0, 1).flatten(1, 2)
    padded = functional.pad(frames, [1] * 4, "replicate")
    filtered = functional.conv2d(padded, filters, groups=count) + 0.5
    filtered = filtered.unflatten(1, (count, colours)).transpose(0, 1).flatten(1, 2)
    chosen = torch.rand(count, 1, 1, 1, device=pictures.device) < share
    return torch.where(chosen, filtered, pictures)


register_augmentation("random_convolution", random_convolution)
