"""A second network that follows a policy's own: a target network, or an average of its weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.learning.columns import Columns
from procgen_kit.learning.network import Network
from procgen_kit.plugins.attributes import module_attributes


class NetworkCopy:
    """Create one with `BatchedPolicy.copy_network`. It runs in eval mode, with no gradient."""

    def __init__(self, network: Network, original: nn.Module) -> None:
        self.network = network
        self._original = original
        self._averaged = 0
        self._attributes = module_attributes(network.model)
        # A copied attribute that refers to a layer or a weight must refer to this network's.
        pairs = zip(_layers_and_weights(original), _layers_and_weights(network.model), strict=True)
        self._counterparts = {id(part): counterpart for part, counterpart in pairs}

    def __call__(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Return logits [B, A] and values [B]."""
        return self.network.evaluate(columns)

    @torch.no_grad()
    def update(self, rate: float = 1.0) -> None:
        """Move each weight this fraction of the way to the original's. A rate of 1 copies them."""
        originals = self._original.state_dict()
        for name, weight in self.network.model.state_dict().items():
            if rate < 1 and weight.is_floating_point():
                weight.lerp_(originals[name], rate)
            else:
                weight.copy_(originals[name])
        for name, keys in self._attributes.items():  # Such as a running mean that is no buffer.
            own, original = (
                each.get_submodule(name) for each in (self.network.model, self._original)
            )
            for key in keys:
                value = vars(original)[key]
                value = value.detach() if torch.is_tensor(value) else value
                vars(own)[key] = copy.deepcopy(value, dict(self._counterparts))

    def average(self, decay: float) -> None:
        """Update a moving average, whose first terms count evenly. Initial weights do not count."""
        self._averaged += 1
        self.update(max(1 - decay, 1 / self._averaged))

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.network.model.state_dict(), "averaged": self._averaged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.model.load_state_dict(state["model"])
        self._averaged = state["averaged"]


def _layers_and_weights(model: nn.Module) -> list[Any]:
    return [*model.modules(), *model.parameters()]
