"""Many observations in little memory: a frame is kept once, however many stacks it is in."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class FrameStore:
    """It keeps each distinct channel of a picture once, telling them apart by their bytes.

    So it works on any wrapper's stacks, in colour or grey, and loses nothing. They stay in the
    host's memory and in their own type, which is `uint8` unless a wrapper has changed that.
    """

    def __init__(self) -> None:
        self.planes: list[bytes] = []
        self.numbers: dict[bytes, int] = {}

    @property
    def nbytes(self) -> int:
        """With Python's overhead, of about 150 bytes a plane."""
        return len(self.planes) * (len(self.planes[0]) + 150) if self.planes else 0

    def add(self, observations: NDArray[Any]) -> NDArray[np.int32]:
        """Keep [B, ...] observations. Returns the numbers of each one's planes, [B, planes]."""
        self.shape, self.dtype = observations.shape[1:], observations.dtype
        return np.array([list(map(self.number, planes(each))) for each in observations], np.int32)

    def get(self, numbers: Tensor) -> Tensor:
        """The observations back, on the device that `numbers` is on."""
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
    """Each channel of each frame. What is not a picture is one plane."""
    if observation.ndim < 3:
        return [observation.tobytes()]
    by_channel = np.ascontiguousarray(np.moveaxis(observation, -1, -3))
    return [plane.tobytes() for plane in by_channel.reshape(-1, *by_channel.shape[-2:])]
