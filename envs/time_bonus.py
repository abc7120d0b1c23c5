"""Add a bonus to each non-final step: positive to reward survival, negative to reward speed."""

from typing import Any

from numpy.typing import NDArray

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedEnv, Ends, Observations, Rewards, RewardShaping


class TimeBonus(RewardShaping):
    def __init__(self, env: BatchedEnv, bonus: float = 0.01) -> None:
        super().__init__(env)
        self.bonus = bonus

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return rewards + self.bonus * ~ends


register_wrapper("time_bonus", TimeBonus)
