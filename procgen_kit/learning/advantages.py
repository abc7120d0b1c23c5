"""How much better than expected each action turned out."""

import torch
from torch import Tensor


def advantages(rewards: Tensor, values: Tensor, discounts: Tensor, lam: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), shaped [T, N].

        A[t] = r[t] + d[t] V[t+1] - V[t] + d[t] lam A[t+1]

    `values` is [T + 1, N]: its last row bootstraps. `discounts` is 0 where an episode ended.
    """
    estimates = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(len(estimates) - 1)):
        estimates[t] += discounts[t] * lam * estimates[t + 1]
    return estimates


def standardized(values: Tensor) -> Tensor:
    """Shifted and scaled to a mean of 0 and a deviation of 1."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def explained_variance(predictions: Tensor, targets: Tensor) -> Tensor:
    """1 for perfect predictions, and 0 for a constant one. Targets that never vary give 0."""
    variance = targets.var(correction=0)
    return torch.where(variance > 0, 1 - (targets - predictions).var(correction=0) / variance, 0)
