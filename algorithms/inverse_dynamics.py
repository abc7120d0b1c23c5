"""An auxiliary task: tell the previous action from what the policy's head is given.

Early on, rewards say little about what to look at. This has an answer at every step, and the
network can give it only by finding the agent and seeing how it moves.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from algorithms.heads import heads
from procgen_kit.learning.network import Columns

_UNSUITED = (
    "inverse_dynamics_coeff needs the logits to come from an nn.Linear with one output for each "
    "action, which is given one row a step. Give your model one, or set inverse_dynamics_coeff: 0."
)


class InverseDynamics:
    """Adds a head to `model` beside each policy head, to be optimised and saved with the rest."""

    def __init__(self, model: nn.Module, num_actions: int) -> None:
        found = [head for head in heads(model, num_actions) if head.out_features == num_actions]
        self.beside = {
            head: nn.Linear(head.in_features, num_actions).to(head.weight.device)
            for head in found
            if head.in_features  # A lazy layer has none yet.
        }
        if not self.beside:
            raise ValueError(_UNSUITED)
        model.add_module("inverse_dynamics_heads", nn.ModuleList(self.beside.values()))
        self._seen: dict[nn.Linear, list[Tensor]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the pass of the network whose `loss` is wanted."""
        self._seen.clear()
        with ExitStack() as stack:
            for head in self.beside:
                hook = head.register_forward_pre_hook(lambda by, x: self._seen[by].append(x[0]))
                stack.enter_context(hook)
            yield

    def loss(self, steps: Columns) -> Tensor:
        """The cross-entropy at each step, but for an episode's first, which follows no action."""
        actions, errors = steps["prev_actions"].long(), []
        for head, seen in self._seen.items():
            # A recurrent model may be called once for each step, and a first pass has checks.
            calls = len(actions) // len(seen[-1])
            last = seen[-calls:]
            if all(x.dim() == 2 and len(x) * len(last) == len(actions) for x in last):
                features = torch.stack(last, dim=1).flatten(0, 1).float()
                guesses = self.beside[head](features)
                errors.append(functional.cross_entropy(guesses, actions, reduction="none"))
        if not errors:
            raise ValueError(_UNSUITED)
        return torch.stack(errors).mean(0) * ~steps["episode_starts"]
