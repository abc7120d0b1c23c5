"""Compact storage for observations: each frame is stored once, however many stacks contain it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class FrameStore:
    """Stores each distinct plane (one channel of one frame) once, comparing planes by their bytes.

    This is lossless for any wrapper's frame stacks, in colour or grey. Planes stay in CPU memory
    and keep their dtype, which is `uint8` unless a wrapper has changed it.
    """

    def __init__(self) -> None:
        self.planes: list[bytes] = []
        self.numbers: dict[bytes, int] = {}

    @property
    def nbytes(self) -> int:
        """The memory used, including Python's overhead of about 150 bytes per plane."""
        return len(self.planes) * (len(self.planes[0]) + 150) if self.planes else 0

    def add(self, observations: NDArray[Any]) -> NDArray[np.int32]:
        """Store [B, ...] observations. Return the indices of their planes, shaped [B, planes]."""
        self.shape, self.dtype = observations.shape[1:], observations.dtype
        return np.array([list(map(self.number, planes(each))) for each in observations], np.int32)

    def get(self, numbers: Tensor) -> Tensor:
        """Rebuild observations from the plane indices that `add` returned, on `numbers.device`."""
        joined = bytearray().join([self.planes[n] for n in numbers.flatten().tolist()])
        flat = torch.from_numpy(np.frombuffer(joined, self.dtype)).to(numbers.device)
        if len(self.shape) < 3:
            return flat.reshape(-1, *self.shape)
        *stack, height, width, channels = self.shape
        return flat.reshape(-1, *stack, channels, height, width).movedim(-3, -1).contiguous()

    def number(self, plane: bytes) -> int:
        number = self.numbers.setdefault(plane, len(self.planes))
        if number == len(self.planes):
            self.planes.append(plane)
        return number


def planes(observation: NDArray[Any]) -> list[bytes]:
    """Return the bytes of each channel of each frame. A non-image observation is a single plane."""
    if observation.ndim < 3:
        return [observation.tobytes()]
    by_channel = np.ascontiguousarray(np.moveaxis(observation, -1, -3))
    return [plane.tobytes() for plane in by_channel.reshape(-1, *by_channel.shape[-2:])]
