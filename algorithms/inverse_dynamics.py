"""An auxiliary loss: predict the previous action from the features that the policy head reads.

Early in training, rewards say little about which pixels matter. This task has a label at every
step, and the network can solve it only by locating the agent and seeing how the agent moves.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from algorithms.heads import AuxiliaryLoss
from procgen_kit.learning.network import Columns


class InverseDynamics(AuxiliaryLoss):
    def __init__(self, model: nn.Module, num_actions: int) -> None:
        super().__init__("inverse_dynamics", model, num_actions, outputs=num_actions)

    def loss(self, steps: Columns) -> Tensor:
        """Return each step's cross-entropy: 0 at an episode's start, with no previous action."""
        actions = steps["prev_actions"].long()
        errors = [
            functional.cross_entropy(logits, actions, reduction="none")
            for logits in self.predictions(len(actions))
        ]
        return torch.stack(errors).mean(0) * ~steps["episode_starts"]
