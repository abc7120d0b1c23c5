"""A standard deviation that is averaged over recent batches."""

import torch
from torch import Tensor, nn


class RunningStd(nn.Module):
    """A module, so that it follows a model to its device and has a `state_dict`."""

    variance: Tensor
    batches: Tensor

    def __init__(self, decay: float, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("variance", torch.zeros(shape))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, rows: Tensor) -> Tensor:
        """Add a batch [B, *shape], and return the result. The first batches are weighted evenly."""
        self.batches += 1
        weight = self.batches.reciprocal().clamp(min=1 - self.decay)
        return self.variance.lerp_(rows.var(0, correction=0), weight).sqrt()
