"""Compress large rewards logarithmically. Unlike clipping, this preserves their order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import Ends, Observations, Rewards, RewardShaping


class LogRewards(RewardShaping):
    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return np.sign(rewards) * np.log1p(np.abs(rewards))


register_wrapper("log_rewards", LogRewards)
