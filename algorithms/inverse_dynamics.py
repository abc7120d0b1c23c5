"""An auxiliary loss: predict the previous action from the features that the policy head reads.

Early in training, rewards say little about which pixels matter. This task has a label at every
step, and the network can solve it only by locating the agent and seeing how the agent moves.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from algorithms.heads import heads
from procgen_kit.learning.network import Columns

_UNSUITABLE_MODEL = (
    "inverse_dynamics_coeff needs the logits to come from an nn.Linear with one output per action "
    "and one input row per step. Add such a layer to your model, or set inverse_dynamics_coeff: 0."
)


class InverseDynamics:
    """Adds one action-prediction head per policy head to `model`, so checkpoints include them."""

    def __init__(self, model: nn.Module, num_actions: int) -> None:
        self.predictors = {
            head: nn.Linear(head.in_features, num_actions).to(head.weight.device)
            for head in heads(model, num_actions)
            # A lazy layer has no in_features yet, so it is skipped.
            if head.out_features == num_actions and head.in_features
        }
        if not self.predictors:
            raise ValueError(_UNSUITABLE_MODEL)
        model.add_module("inverse_dynamics_heads", nn.ModuleList(self.predictors.values()))
        self._inputs: dict[nn.Linear, list[Tensor]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the policy heads' inputs during a forward pass, for `loss` to use afterwards."""
        self._inputs.clear()
        with ExitStack() as stack:
            for head in self.predictors:
                hook = head.register_forward_pre_hook(lambda m, x: self._inputs[m].append(x[0]))
                stack.enter_context(hook)
            yield

    def loss(self, steps: Columns) -> Tensor:
        """Return each step's cross-entropy: 0 at an episode's start, with no previous action."""
        actions = steps["prev_actions"].long()
        errors = []
        for head, inputs in self._inputs.items():
            # Recurrent models may run once per step. Skip earlier calls by `Network._self_check`.
            calls = len(actions) // len(inputs[-1])
            last = inputs[-calls:]
            if all(x.dim() == 2 and len(x) * len(last) == len(actions) for x in last):
                features = torch.stack(last, dim=1).flatten(0, 1).float()
                logits = self.predictors[head](features)
                errors.append(functional.cross_entropy(logits, actions, reduction="none"))
        if not errors:
            raise ValueError(_UNSUITABLE_MODEL)
        return torch.stack(errors).mean(0) * ~steps["episode_starts"]
