"""Advantage estimation: how much better each action turned out than the value function expected."""

import torch
from torch import Tensor

from procgen_kit.learning.columns import Columns
from procgen_kit.learning.shapes import check_no_expansion


def advantages(rewards: Tensor, values: Tensor, discounts: Tensor, lam: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), shaped [T, N].

        A[t] = r[t] + d[t] V[t+1] - V[t] + d[t] lam A[t+1]

    `values` is [T + 1, N]: its last row bootstraps. `discounts` is 0 where an episode ended.
    """
    check_no_expansion(rewards=rewards, values=values[1:], discounts=discounts)
    estimates = rewards + discounts * values[1:] - values[:-1]
    for t in reversed(range(len(estimates) - 1)):
        estimates[t] += discounts[t] * lam * estimates[t + 1]
    return estimates


def batch_advantages(batch: Columns, num_envs: int, gamma: float, lam: float) -> Tensor:
    """Return the `advantages` of a batch of T × N rows, as one more column.

    Time-outs count as terminal. The batch's last step bootstraps from the value function.
    """
    names = "rewards", "terminateds", "vf_preds", "values_bootstrapped"
    rewards, ends, values, next_values = (batch[name].reshape(-1, num_envs) for name in names)
    return advantages(rewards, torch.cat([values, next_values[-1:]]), gamma * ~ends, lam).flatten()


def standardized(values: Tensor) -> Tensor:
    """Return `values` shifted and scaled to a mean of 0 and a standard deviation of 1."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def explained_variance(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return 1 - Var(targets - predictions) / Var(targets), or 0 if the targets are constant."""
    check_no_expansion(predictions=predictions, targets=targets)
    variance = targets.var(correction=0)
    return torch.where(variance > 0, 1 - (targets - predictions).var(correction=0) / variance, 0)
