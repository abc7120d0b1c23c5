"""Random convolution (Lee et al., 2020): change colours and textures, but preserve shapes."""

import torch
from torch import Tensor
from torch.nn import functional

from algorithms.augmentations.frames import by_frame
from procgen_kit.experiment.settings import Fraction
from procgen_kit.plugins.catalogue import register_augmentation


def random_convolution(images: Tensor, share: Fraction = 0.9, grey: bool = False) -> Tensor:
    """With probability `share`, convolve each image with its own random 3×3 filter."""
    centred = by_frame(images - 0.5, grey)
    count, _, colours = centred.shape[:3]
    filters = torch.randn(count * colours, colours, 3, 3, device=images.device)
    filters /= (9 * colours) ** 0.5  # Keeps the output's variance close to the input's.

    # One grouped convolution filters every image: images are the groups, frames are the batch.
    frames = centred.transpose(0, 1).flatten(1, 2)
    padded = functional.pad(frames, [1] * 4, "replicate")
    filtered = functional.conv2d(padded, filters, groups=count) + 0.5
    filtered = filtered.unflatten(1, (count, colours)).transpose(0, 1).flatten(1, 2)
    chosen = torch.rand(count, 1, 1, 1, device=images.device) < share
    return torch.where(chosen, filtered, images)


register_augmentation("random_convolution", random_convolution)
