"""An auxiliary task: tell the previous action from what the policy's head is given.

Early on, rewards say little about what to look at. This has an answer at every step, and the
network can give it only by finding the agent and seeing how it moves.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from algorithms.heads import heads
from procgen_kit.learning.network import Columns


class InverseDynamics:
    def __init__(self, model: nn.Module, num_actions: int) -> None:
        found = [head for head in heads(model, num_actions) if head.out_features == num_actions]
        if not found:
            raise ValueError(
                "inverse_dynamics_coeff needs the logits to come from an nn.Linear with one output "
                "for each action. Give your model one, or set inverse_dynamics_coeff: 0."
            )
        self.policy_head = found[-1]
        self.head = nn.Linear(self.policy_head.in_features, num_actions)
        # As a part of the model, it is optimised, saved and loaded with the rest.
        model.add_module("inverse_dynamics_head", self.head.to(self.policy_head.weight.device))
        self._seen: list[Tensor] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the pass of the network whose `loss` is wanted."""
        self._seen = []
        with self.policy_head.register_forward_pre_hook(lambda _, x: self._seen.append(x[0])):
            yield

    def loss(self, steps: Columns) -> Tensor:
        """The cross-entropy at each step, but for an episode's first, which follows no action."""
        actions = steps["prev_actions"].long()
        # A recurrent model may be called once for each step, and a first pass is checked by others.
        calls = len(actions) // self._seen[-1][..., 0].numel()
        features = torch.stack(self._seen[-calls:], dim=1).flatten(0, -2).float()
        errors = functional.cross_entropy(self.head(features), actions, reduction="none")
        return errors * ~steps["episode_starts"]
