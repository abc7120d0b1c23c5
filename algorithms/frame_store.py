"""Compact storage for observations: each frame is stored once, however many stacks contain it."""

import math

import torch
from torch import Tensor

_ROWS_PER_DOWNLOAD = 512


class FrameStore:
    """Stores each distinct plane (one channel of one frame) once, comparing planes by their bytes.

    This is lossless for any wrapper's frame stacks, in colour or grey. Planes stay in CPU memory
    and keep their dtype, which is `uint8` unless a wrapper has changed it. Splitting observations
    into planes and joining them again is most of the work, so it is done on the network's device.
    """

    def __init__(self) -> None:
        self.planes: list[bytes] = []
        self.numbers: dict[bytes, int] = {}

    @property
    def nbytes(self) -> int:
        """The memory used, including Python's overhead of about 150 bytes per plane."""
        return len(self.planes) * (len(self.planes[0]) + 150) if self.planes else 0

    def add(self, observations: Tensor) -> Tensor:
        """Store [B, ...] observations. Return their planes' indices, [B, planes], on the CPU."""
        self.shape, self.dtype = observations.shape[1:], observations.dtype
        numbers = [
            self.number(plane.tobytes())
            for rows in observations.split(_ROWS_PER_DOWNLOAD)
            for plane in planes(rows).cpu().numpy()
        ]
        return torch.tensor(numbers, dtype=torch.int32).reshape(len(observations), -1)

    def get(self, numbers: Tensor, device: torch.device) -> Tensor:
        """Rebuild observations on `device`, from the plane indices that `add` returned."""
        # A GPU can fetch pinned memory by itself, while the CPU goes on to the next minibatch.
        size = len(numbers) * math.prod(self.shape)
        flat = torch.empty(size, dtype=self.dtype, pin_memory=device.type == "cuda")
        memory, length = flat.numpy().data.cast("B"), len(self.planes[0])
        for i, number in enumerate(numbers.flatten().tolist()):
            memory[i * length : (i + 1) * length] = self.planes[number]
        flat = flat.to(device, non_blocking=True)
        if len(self.shape) < 3:
            return flat.reshape(-1, *self.shape)
        *stack, height, width, channels = self.shape
        return flat.reshape(-1, *stack, channels, height, width).movedim(-3, -1).contiguous()

    def number(self, plane: bytes) -> int:
        number = self.numbers.setdefault(plane, len(self.planes))
        if number == len(self.planes):
            self.planes.append(plane)
        return number


def planes(observations: Tensor) -> Tensor:
    """Return each channel of each frame as a row. A non-image observation is a single plane."""
    if observations.dim() < 4:
        return observations.reshape(len(observations), -1)
    return observations.movedim(-1, -3).flatten(-2).flatten(0, -2).contiguous()
