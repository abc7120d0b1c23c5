"""Muon (Jordan et al., 2024): SGD with momentum, with each matrix's update orthogonalised.

We avoid `torch.optim.Muon`: it rejects conv weights and uses bf16, which a T4 and most CPUs lack.
On a GPU, small matrices cost more to launch than to multiply, so they are updated in stacks.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MAX_PADDING = 2**15  # The most zeros that may be added to a matrix, so that it can join a stack.


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr_scale: float, momentum: float) -> None:
        super().__init__([{"params": matrices}], {"lr": 0.0})
        self.lr_scale, self.momentum = lr_scale, momentum

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        if not (weights := [each for each in group["params"] if each.grad is not None]):
            return
        gradients = [weight.grad for weight in weights]
        velocities = [self.velocity(weight) for weight in weights]
        torch._foreach_mul_(velocities, self.momentum)
        torch._foreach_add_(velocities, gradients)
        updates = list(torch._foreach_add(gradients, velocities, alpha=self.momentum))  # Nesterov.
        for similar in group_by_shape(updates):
            orthogonalise_in_place(similar)
        # Match the RMS of a typical Adam update, for any matrix shape (Liu et al., 2025).
        torch._foreach_mul_(updates, [0.2 * math.sqrt(sides(each)[1]) for each in updates])
        torch._foreach_sub_(weights, updates, alpha=group["lr"] * self.lr_scale)

    def velocity(self, weight: Tensor) -> Tensor:
        if not self.state[weight]:
            self.state[weight]["velocity"] = torch.zeros_like(weight)
        return self.state[weight]["velocity"]


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return [..., rows, columns] matrices with singular values near 1, by Newton-Schulz steps."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = matrices.reshape(-1, *matrices.shape[-2:])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):  # X ← aX + (bG + cG²)X, where G = XXᵀ.
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.reshape(matrices.shape)


def orthogonalise_in_place(updates: list[Tensor]) -> None:
    """Orthogonalise one of `group_by_shape`'s groups. Columns of zeros do not change the result."""
    stack = updates[0].new_zeros(len(updates), *sides(updates[0]))
    for matrix, update in zip(stack, updates, strict=True):
        view_like(matrix, update).copy_(update)
    for matrix, update in zip(orthogonalised(stack), updates, strict=True):
        update.copy_(view_like(matrix, update))


def group_by_shape(updates: list[Tensor]) -> list[list[Tensor]]:
    """Group the matrices that have equal short sides and similar long sides, longest first."""
    groups: list[list[Tensor]] = []
    for update in sorted(updates, key=sides, reverse=True):
        short, long = sides(update)
        rows, columns = sides(groups[-1][0]) if groups else (0, 0)
        if short == rows and short * (columns - long) <= _MAX_PADDING:
            groups[-1].append(update)
        else:
            groups.append([update])
    return groups


def sides(weight: Tensor) -> list[int]:
    """Return the short and the long side of `weight`, as a matrix with one row for each output."""
    return sorted((len(weight), weight.numel() // len(weight)))


def view_like(padded: Tensor, weight: Tensor) -> Tensor:
    """Return the part of a padded [short, long] matrix that holds `weight`, in its shape."""
    short, long = sides(weight)
    matrix = padded[:, :long] if len(weight) == short else padded[:, :long].T
    return matrix.unflatten(1, weight.shape[1:])
