"""An auxiliary loss: predict the rewards and failures of the next few steps.

The value function blends every future event into one number, so it is slow to show which pixels
matter. A reward or a death that is a few steps away has a cause that is on the screen now.
"""

import torch
from torch import Tensor, nn

from algorithms.heads import AuxiliaryLoss
from algorithms.running_std import RunningStd
from procgen_kit.learning.advantages import advantages
from procgen_kit.learning.network import Columns

DISCOUNTS = (0.6, 0.85)  # Horizons of about 2 and 7 steps.
_OUTPUTS = 2 * len(DISCOUNTS)
_STD_DECAY = 0.98  # Per batch.
_MIN_STD = 0.01  # An outcome that has not happened yet has no spread to divide by.


class OutcomePrediction(AuxiliaryLoss):
    def __init__(self, model: nn.Module, num_actions: int) -> None:
        super().__init__("outcome_prediction", model, num_actions, _OUTPUTS)
        for layer in self.layers.values():
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.std = RunningStd(_STD_DECAY, (_OUTPUTS,)).to(next(model.parameters()).device)
        model.add_module("outcome_std", self.std)

    def targets(self, rewards: Tensor, ends: Tensor) -> Tensor:
        """Return the `outcomes` of a [T, N] batch, each divided by its recent spread."""
        rows = outcomes(rewards, ends).flatten(0, 1)
        return rows / (self.std(rows) + _MIN_STD)

    def loss(self, steps: Columns) -> Tensor:
        """Return each step's mean squared error."""
        targets = steps["outcome_targets"]
        return (torch.stack(self.predictions(len(targets))) - targets).square().mean((0, 2))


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
