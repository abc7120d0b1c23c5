"""Put every game's rewards on the same scale, using its `return_min` and `return_max`."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from pydantic import PositiveFloat

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedEnv, Ends, Observations, Rewards, RewardShaping


class ScaleRewards(RewardShaping):
    """Scales rewards so that the game's maximum and minimum returns are `span` apart.

    Set `normalize_rewards: false`, because reward normalisation would undo the scaling.
    """

    def __init__(
        self, env: BatchedEnv, env_config: Mapping[str, Any], span: PositiveFloat = 10.0
    ) -> None:
        super().__init__(env)
        self.factor = span / (env_config["return_max"] - env_config["return_min"])

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return rewards * self.factor


register_wrapper("scale_rewards", ScaleRewards)
