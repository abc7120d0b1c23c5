"""Compact storage for observations: each frame is stored once, however many stacks contain it.

A plane is one channel of one frame. Comparing planes by their bytes is lossless for any wrapper's
frame stacks, in colour or grey, and for any dtype.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ROWS_PER_DOWNLOAD = 512


def distinct_planes(images: Tensor) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Split [B, ..., H, W, C] images into their distinct planes [P, H, W], on the CPU.

    Also return each plane's index, [B, ..., C]. The split is most of the work, so it is done on
    the images' own device.
    """
    numbers: dict[bytes, int] = {}
    indices = []
    for rows in images.split(_ROWS_PER_DOWNLOAD):
        planes = rows.movedim(-1, -3).flatten(0, -3).contiguous().cpu().numpy()
        indices += [numbers.setdefault(plane.tobytes(), len(numbers)) for plane in planes]
    distinct = np.frombuffer(b"".join(numbers), planes.dtype).reshape(-1, *planes.shape[1:])
    return distinct, np.array(indices, np.int32).reshape(*images.shape[:-3], images.shape[-1])


def join_planes(planes: Tensor) -> Tensor:
    """Return the images [B, ..., H, W, C] whose planes are [B, ..., C, H, W]."""
    if planes.is_cpu:  # NumPy interleaves whole planes several times as fast as torch.
        return torch.from_numpy(np.stack(list(planes.movedim(-3, 0).numpy()), axis=-1))
    return planes.movedim(-3, -1).contiguous()
