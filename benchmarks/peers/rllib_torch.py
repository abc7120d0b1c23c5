"""RLlib's stock PPO in torch."""

from typing import Any

import progress_log
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from peers.rllib import train
from peers.trunk import Trunk

recipe = progress_log.read_recipe()


class Model(TorchModelV2, nn.Module):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        TorchModelV2.__init__(self, *arguments, **named)
        nn.Module.__init__(self)
        heads = nn.Linear(recipe.model.custom_model_config.hidden_size, 15 + 1)
        self.network = nn.Sequential(Trunk(recipe), heads)

    def forward(self, inputs: Any, state: Any, _: Any) -> Any:
        self._out = self.network(inputs["obs"].permute(0, 3, 1, 2) / 255)
        return self._out[:, :-1], state

    def value_function(self) -> Any:
        return self._out[:, -1]


train(recipe, "torch", Model)
