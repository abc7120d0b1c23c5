"""Tell a network's trunk from its heads, and add heads for auxiliary losses."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from procgen_kit.learning.heads import find_heads

_UNSUITABLE_MODEL = (
    "{0}_coeff needs a policy head that begins with an nn.Linear and has one input row per step. "
    "Mark one with policy_head() (docs/models.md), or set {0}_coeff: 0."
)


class AuxiliaryHead(nn.Linear):
    """A layer that only an auxiliary loss uses. It is neither an output head nor in the trunk."""


def heads(model: nn.Module, num_actions: int) -> list[nn.Linear]:
    """Return the last linear layer of each policy head and value head."""
    policy, value = find_heads(model, num_actions)
    return [layer for head in (*policy, *value) for layer in _linear_layers(head)[-1:]]


def trunk_matrices(model: nn.Module, num_actions: int) -> list[Tensor]:
    """Return the weights of every linear, convolutional and recurrent layer but the `heads`."""
    kinds = (nn.Linear, nn.Conv2d, nn.RNNCellBase, nn.RNNBase)
    excluded = heads(model, num_actions)
    layers = (each for each in model.modules() if isinstance(each, kinds))
    trunk = (each for each in layers if each not in excluded and type(each) is not AuxiliaryHead)
    return [w for layer in trunk for w in layer.parameters(recurse=False) if w.dim() > 1]


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [each for each in module.modules() if isinstance(each, nn.Linear)]


class AuxiliaryLoss:
    """The base of a loss that trains one more head on the input of each policy head.

    The heads are added to `model`, so checkpoints include them. The experiment's key for the loss
    is `name` followed by `_coeff`.
    """

    def __init__(self, name: str, model: nn.Module, num_actions: int, outputs: int) -> None:
        self.name = name
        self.layers = {
            first: AuxiliaryHead(first.in_features, outputs).to(first.weight.device)
            for head in find_heads(model, num_actions).policy
            for first in _linear_layers(head)[:1]
            if first.in_features  # A lazy layer has none yet, so it is skipped.
        }
        if not self.layers:
            raise ValueError(_UNSUITABLE_MODEL.format(name))
        model.add_module(f"{name}_heads", nn.ModuleList(self.layers.values()))
        self._inputs: dict[nn.Linear, list[Tensor]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the policy heads' inputs during a forward pass, for `predictions` to use."""
        self._inputs.clear()
        with ExitStack() as stack:
            for head in self.layers:
                hook = head.register_forward_pre_hook(lambda m, x: self._inputs[m].append(x[0]))
                stack.enter_context(hook)
            yield

    def predictions(self, rows: int) -> list[Tensor]:
        """Return each head's outputs [rows, outputs] for the forward pass that was watched."""
        outputs = []
        for head, inputs in self._inputs.items():
            # Recurrent models may run once per step. Skip earlier calls by the self-check.
            calls = rows // len(inputs[-1])
            last = inputs[-calls:]
            if all(x.dim() == 2 and len(x) * len(last) == rows for x in last):
                outputs.append(self.layers[head](torch.stack(last, dim=1).flatten(0, 1).float()))
        if not outputs:
            raise ValueError(_UNSUITABLE_MODEL.format(self.name))
        return outputs
