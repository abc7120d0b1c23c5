"""The terms of a policy-gradient loss. Each function returns one value per step, shaped [B]."""

import torch
from torch import Tensor

from procgen_kit.learning.shapes import check_no_expansion

# An action masked with a logit of -inf has this log-probability instead, because 0 × inf is NaN.
# Its probability is still exactly 0.
_MIN_LOG_PROBABILITY = -1e4


def log_probability(logits: Tensor, actions: Tensor) -> Tensor:
    """Return log pi(action), given `logits` [B, A] and `actions` [B]."""
    return logits.log_softmax(-1).gather(-1, actions[:, None])[:, 0]


def entropy(logits: Tensor) -> Tensor:
    """Return the policy's entropy, -sum pi log pi, in nats."""
    return -(logits.softmax(-1) * _finite_log_softmax(logits)).sum(-1)


def kl_divergence(old_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(old || new) = sum old (log old - log new), summed over all actions."""
    check_no_expansion(old_logits=old_logits, logits=logits)
    old = _finite_log_softmax(old_logits)
    return (old.exp() * (old - _finite_log_softmax(logits))).sum(-1)


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's clipped loss, -min(r A, clip(r, 1 - c, 1 + c) A) (Schulman et al., 2017).

    `ratios` is each action's probability under the new policy divided by that under the old.
    """
    check_no_expansion(ratios=ratios, advantages=advantages)
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def clipped_squared_error(
    values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None
) -> Tensor:
    """Return PPO's value loss: the larger of the unclipped and the clipped squared error.

    Values are clipped to within `clip` of `old_values`, so moving further cannot lower the loss.
    """
    check_no_expansion(values=values, old_values=old_values, targets=targets)
    unclipped = (values - targets).square()
    if clip is None:
        return unclipped
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(unclipped, (clipped - targets).square())


def _finite_log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp(min=_MIN_LOG_PROBABILITY)
