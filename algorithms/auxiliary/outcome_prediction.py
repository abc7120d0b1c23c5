"""An auxiliary loss: predict the rewards and failures of the next few steps.

The value function blends every future event into one number, so it is slow to show which pixels
matter. A reward or a death that is a few steps away has a cause that is on the screen now.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from algorithms.auxiliary import AuxiliaryLoss
from algorithms.running_std import RunningStd
from procgen_kit.learning.advantages import advantages
from procgen_kit.learning.network import Columns
from procgen_kit.plugins.catalogue import register_auxiliary_loss
from procgen_kit.rllib.policy import BatchedPolicy

DISCOUNTS = (0.6, 0.85)  # Horizons of about 2 and 7 steps.
_OUTPUTS = 2 * len(DISCOUNTS)
_STD_DECAY = 0.98  # Per batch.
_MIN_STD = 0.01  # An outcome that has not happened yet has no spread to divide by.


class OutcomePrediction(AuxiliaryLoss):
    def __init__(self, policy: BatchedPolicy, coeff: NonNegativeFloat = 1.0) -> None:
        super().__init__(policy, coeff)
        self.std = RunningStd(_STD_DECAY, (_OUTPUTS,)).to(policy.device)
        policy.model.add_module("outcome_std", self.std)  # Checkpoints know it by this name.

    def make_head(self, features: int) -> nn.Module:
        head = nn.Linear(features, _OUTPUTS)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return head

    def targets(self, batch: Columns) -> Columns:
        """Return the batch's `outcomes`, each divided by its recent spread."""
        sums = outcomes(batch["rewards"], batch["terminateds"])
        return {"outcome_targets": sums / (self.std(sums.flatten(0, 1)) + _MIN_STD)}

    def loss(self, predictions: Tensor, steps: Columns) -> Tensor:
        return (predictions - steps["outcome_targets"]).square().mean(1)


def outcomes(rewards: Tensor, ends: Tensor) -> Tensor:
    """Return the discounted sums of rewards, then of failures, as [T, N, 2 × len(DISCOUNTS)].

    A failure is an episode's end with no positive reward. The sums stop at the batch's end.
    """
    failures = (ends & (rewards <= 0)).float()
    no_values = rewards.new_zeros(len(rewards) + 1, rewards.shape[1])
    sums = [
        advantages(events, no_values, discount * ~ends, lam=1)
        for events in (rewards, failures)
        for discount in DISCOUNTS
    ]
    return torch.stack(sums, dim=-1)


register_auxiliary_loss("outcome_prediction", OutcomePrediction)
