"""The terms of a policy-gradient loss. Each gives one value a step, shaped [B]."""

import torch
from torch import Tensor


def log_probability(logits: Tensor, actions: Tensor) -> Tensor:
    """log pi(action), from `logits` [B, A] and `actions` [B]."""
    return logits.log_softmax(-1).gather(-1, actions[:, None])[:, 0]


def entropy(logits: Tensor) -> Tensor:
    """-sum pi log pi, in nats."""
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def kl_divergence(old_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(old || new) = sum old (log old - log new), over all actions."""
    old = old_logits.log_softmax(-1)
    return (old.exp() * (old - logits.log_softmax(-1))).sum(-1)


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """-min(r A, clip(r, 1 - c, 1 + c) A), PPO's objective (Schulman et al., 2017), negated.

    `ratios` is the new probability of each action over the old one.
    """
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def clipped_squared_error(
    values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None
) -> Tensor:
    """The larger of the plain squared error and that of a value held within `clip` of the old.

    So a value that has moved `clip` towards its target gains nothing by moving further.
    """
    plain = (values - targets).square()
    if clip is None:
        return plain
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(plain, (held - targets).square())
