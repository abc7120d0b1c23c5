"""The Nature DQN network (Mnih et al., 2015): three convolutions, far cheaper than IMPALA's."""

from typing import Any

from gymnasium import Space
from pydantic import PositiveInt
from ray.rllib.models import ModelCatalog
from torch import nn

from models.image_network import HeadOptions, ImageNetwork
from models.inputs import Inputs
from procgen_kit.experiment.options import takes
from procgen_kit.rllib.policy import ActorCritic


class NatureOptions(HeadOptions):
    channels: tuple[PositiveInt, PositiveInt, PositiveInt] = (32, 64, 64)
    hidden_size: PositiveInt = 512


@takes(NatureOptions)
class NatureCNN(ActorCritic):
    def build(self, observation_space: Space[Any], num_actions: int, **given: Any) -> nn.Module:
        inputs, options = Inputs(observation_space), NatureOptions(**given)
        first, second, third = options.channels
        stages = nn.Sequential(
            nn.Conv2d(inputs.image_shape[0], first, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(first, second, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(second, third, 3),
        )
        return ImageNetwork(inputs, stages, num_actions, options)


ModelCatalog.register_custom_model("nature_cnn", NatureCNN)
