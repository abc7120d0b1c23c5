"""An auxiliary loss: predict the previous action from the features that the policy head reads.

Early in training, rewards say little about which pixels matter. This task has a label at every
step, and the network can solve it only by locating the agent and seeing how the agent moves.
"""

from torch import Tensor, nn
from torch.nn import functional

from algorithms.auxiliary import AuxiliaryLoss
from procgen_kit.learning.network import Columns
from procgen_kit.plugins.catalogue import register_auxiliary_loss


class InverseDynamics(AuxiliaryLoss):
    def make_head(self, features: int) -> nn.Module:
        return nn.Linear(features, self.num_actions)

    def loss(self, predictions: Tensor, steps: Columns) -> Tensor:
        """Return each step's cross-entropy: 0 at an episode's start, with no previous action."""
        errors = functional.cross_entropy(predictions, steps["prev_actions"], reduction="none")
        return errors * ~steps["episode_starts"]


register_auxiliary_loss("inverse_dynamics", InverseDynamics)
