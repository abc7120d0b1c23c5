"""Split stacked channels into frames, for augmentations that treat every frame the same way."""

from torch import Tensor


def by_frame(images: Tensor, grey: bool) -> Tensor:
    """Reshape to [B, frames, colours, H, W]. A multiple of 3 channels means RGB, unless `grey`."""
    return images.unflatten(1, (-1, 1 if grey or images.shape[1] % 3 else 3))
