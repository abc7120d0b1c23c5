"""Change colours and textures, and keep shapes (Lee et al., 2020)."""

import torch
from torch import Tensor
from torch.nn import functional

from procgen_kit.experiment.settings import Fraction
from procgen_kit.plugins.catalogue import register_augmentation


def random_convolution(pictures: Tensor, share: Fraction = 0.9) -> Tensor:
    """`share` of the pictures each get a 3×3 filter of their own. The rest stay as they are."""
    count, channels = pictures.shape[:2]
    colours = 1 if channels % 3 else 3
    filters = torch.randn(count * colours, colours, 3, 3, device=pictures.device)
    filters /= (9 * colours) ** 0.5  # So that the result varies about as much as the picture.

    # Each picture is a group of one convolution's channels, and its frames are the batch.
    frames = (pictures - 0.5).unflatten(1, (-1, colours)).transpose(0, 1).flatten(1, 2)
    padded = functional.pad(frames, [1] * 4, "replicate")
    filtered = functional.conv2d(padded, filters, groups=count) + 0.5
    filtered = filtered.unflatten(1, (count, colours)).transpose(0, 1).flatten(1, 2)
    chosen = torch.rand(count, 1, 1, 1, device=pictures.device) < share
    return torch.where(chosen, filtered, pictures)


register_augmentation("random_convolution", random_convolution)
