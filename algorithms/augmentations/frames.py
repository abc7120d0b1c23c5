"""For augmentations that must treat each of a stack's frames alike."""

from torch import Tensor


def by_frame(pictures: Tensor, grey: bool) -> Tensor:
    """[B, frames, colours, H, W]. Channels that come in threes are RGB, unless `grey`."""
    return pictures.unflatten(1, (-1, 1 if grey or pictures.shape[1] % 3 else 3))
