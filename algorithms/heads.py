"""Find the output heads and the trunk of any network by its layers' shapes, and add more heads."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

_UNSUITABLE_MODEL = (
    "{0}_coeff needs the logits to come from an nn.Linear with one output per action "
    "and one input row per step. Add such a layer to your model, or set {0}_coeff: 0."
)


class AuxiliaryHead(nn.Linear):
    """A layer that only an auxiliary loss uses. It is neither an output head nor in the trunk."""


def heads(model: nn.Module, num_actions: int) -> list[nn.Linear]:
    """Return the linear layers with one output (value heads) or one per action (policy heads)."""
    layers = (layer for layer in _own_layers(model) if isinstance(layer, nn.Linear))
    return [layer for layer in layers if layer.out_features in (1, num_actions)]


def trunk_matrices(model: nn.Module, num_actions: int) -> list[Tensor]:
    """Return the weights of every linear, convolutional and recurrent layer that is not a head."""
    kinds = (nn.Linear, nn.Conv2d, nn.RNNCellBase, nn.RNNBase)
    excluded = heads(model, num_actions)
    layers = (each for each in _own_layers(model) if isinstance(each, kinds))
    trunk = (layer for layer in layers if layer not in excluded)
    return [w for layer in trunk for w in layer.parameters(recurse=False) if w.dim() > 1]


def _own_layers(model: nn.Module) -> Iterator[nn.Module]:
    return (layer for layer in model.modules() if not isinstance(layer, AuxiliaryHead))


class AuxiliaryLoss:
    """The base of a loss that trains one more head on the input of each policy head.

    The heads are added to `model`, so checkpoints include them. The experiment's key for the loss
    is `name` followed by `_coeff`.
    """

    def __init__(self, name: str, model: nn.Module, num_actions: int, outputs: int) -> None:
        self.name = name
        self.layers = {
            head: AuxiliaryHead(head.in_features, outputs).to(head.weight.device)
            for head in heads(model, num_actions)
            # A lazy layer has no in_features yet, so it is skipped.
            if head.out_features == num_actions and head.in_features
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
            # Recurrent models may run once per step. Skip earlier calls by `Network._self_check`.
            calls = rows // len(inputs[-1])
            last = inputs[-calls:]
            if all(x.dim() == 2 and len(x) * len(last) == rows for x in last):
                outputs.append(self.layers[head](torch.stack(last, dim=1).flatten(0, 1).float()))
        if not outputs:
            raise ValueError(_UNSUITABLE_MODEL.format(self.name))
        return outputs
