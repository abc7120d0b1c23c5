"""Muon (Jordan et al., 2024): SGD with momentum, with each matrix's update orthogonalised.

We avoid `torch.optim.Muon`: it rejects conv weights and uses bf16, which a T4 and most CPUs lack.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr_scale: float, momentum: float) -> None:
        super().__init__([{"params": matrices}], {"lr": 0.0})
        self.lr_scale, self.momentum = lr_scale, momentum

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in (each for each in group["params"] if each.grad is not None):
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.mul_(self.momentum).add_(weight.grad)
            update = orthogonalised((weight.grad + self.momentum * velocity).flatten(1))  # Nesterov
            # Match the RMS of a typical Adam update, for any matrix shape (Liu et al., 2025).
            rate = group["lr"] * self.lr_scale * 0.2 * math.sqrt(max(update.shape))
            weight.sub_(update.reshape(weight.shape), alpha=rate)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values brought near 1, by five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x
