"""SOAP (Vyas et al., 2024): AdamW, run in the eigenbases of each matrix's gradient covariances.

Directions in which the gradient is consistent get large steps even if the gradient is small, and
directions in which it is only noise get small ones. Muon gives every direction the same step.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from procgen_kit.learning.threads import in_parallel

_VARIANCE_DECAY = 0.99
_WARM_UP_STEPS = 32
_BASIS_INTERVAL = 32  # Steps between eigendecompositions.
_EARLY_BASIS_STEPS = (2, 8, 16)
_POWER_ITERATIONS = 3
_MAX_ROTATED_SIZE = 1024  # A longer side is not rotated: its eigendecomposition would take seconds.


class Soap(torch.optim.Optimizer):
    def __init__(
        self, matrices: Iterable[Tensor], lr_scale: float, momentum: float, weight_decay: float = 0
    ) -> None:
        super().__init__([{"params": matrices}], {"lr": 0.0})
        self.lr_scale, self.momentum, self.weight_decay = lr_scale, momentum, weight_decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        weights = [each for each in group["params"] if each.grad is not None]
        for weight in weights:
            self.state[weight] = self.state[weight] or initial_state(weight.grad.flatten(1))
        if weights and weights[0].is_cpu:  # These matrices are too small to split between threads.
            largest_first = sorted(weights, key=lambda each: -each[0].numel())
            in_parallel(lambda weight: self.update(weight, group["lr"]), largest_first)
        else:
            for weight in weights:
                self.update(weight, group["lr"])

    def update(self, weight: Any, lr: float) -> None:
        gradient, state = weight.grad.flatten(1), self.state[weight]
        state["step"] += 1
        rate = lr * self.lr_scale * min(1, state["step"] / _WARM_UP_STEPS)
        direction = self.direction(gradient, state).reshape(weight.shape)
        weight.mul_(1 - rate * self.weight_decay).sub_(direction, alpha=rate)
        update_bases(gradient, state)

    def direction(self, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        """Update the moments, and return Adam's update, computed in the rotated space."""
        step, bases = state["step"], state["bases"]
        gradient = rotated(gradient, bases)
        state["mean"].lerp_(gradient, 1 - self.momentum)
        state["variance"].lerp_(gradient.square(), 1 - _VARIANCE_DECAY)
        mean = state["mean"] / (1 - self.momentum**step)
        std = (state["variance"] / (1 - _VARIANCE_DECAY**step)).sqrt()
        return rotated(mean / (std + 1e-8), {axis: basis.T for axis, basis in bases.items()})


def initial_state(gradient: Tensor) -> dict[str, Any]:
    sizes = {axis: size for axis, size in enumerate(gradient.shape) if size <= _MAX_ROTATED_SIZE}
    return {
        "step": 0,
        "mean": torch.zeros_like(gradient),  # Both moments are those of the rotated gradient.
        "variance": torch.zeros_like(gradient),
        "covariances": {axis: gradient.new_zeros(size, size) for axis, size in sizes.items()},
        "bases": {axis: gradient.new_ones(size).diag() for axis, size in sizes.items()},
    }


def rotated(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Return `matrix` with each axis in `bases` expressed in the columns of that axis's basis."""
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix


def update_bases(gradient: Tensor, state: dict[str, Any]) -> None:
    """Add `gradient` to the covariances. Now and then, make their eigenvectors the new bases."""
    for axis, covariance in state["covariances"].items():
        rows = gradient.T if axis else gradient
        covariance.addmm_(rows, rows.T, beta=_VARIANCE_DECAY)
    if state["step"] % _BASIS_INTERVAL and state["step"] not in _EARLY_BASIS_STEPS:
        return
    old = state["bases"]
    new = {axis: eigenvectors(each, old[axis]) for axis, each in state["covariances"].items()}
    state["bases"] = new
    overlaps = {axis: old[axis].T @ new[axis] for axis in new}
    state["mean"] = rotated(state["mean"], overlaps)
    # Each new direction's variance is the mean of the old ones', weighted by their squared overlap.
    squared = {axis: overlap.square() for axis, overlap in overlaps.items()}
    state["variance"] = rotated(state["variance"], squared)


def eigenvectors(covariance: Tensor, previous: Tensor) -> Tensor:
    # `eigh` raises an error on NaN, which would hide the kit's own report that training diverged.
    scaled = (covariance / covariance.trace()).nan_to_num()
    scaled.diagonal().add_(1e-8)
    if scaled.is_cuda:  # `eigh` would make the CPU wait for the GPU.
        return refined_eigenvectors(scaled, previous)
    return torch.linalg.eigh(scaled).eigenvectors


def refined_eigenvectors(covariance: Tensor, vectors: Tensor) -> Tensor:
    """Improve an estimate of the eigenvectors by power iteration and QR, as the SOAP paper does."""
    for _ in range(_POWER_ITERATIONS):
        product = covariance @ vectors
        eigenvalues = (vectors * product).sum(0)
        vectors = torch.linalg.qr(product[:, eigenvalues.argsort(descending=True)]).Q
    return vectors
