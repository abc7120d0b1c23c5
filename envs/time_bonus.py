"""Reward staying alive, or with a negative bonus, haste."""

from typing import Any

from numpy.typing import NDArray

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    BatchedEnv,
    Ends,
    Observations,
    Rewards,
    RewardShaping,
)


class TimeBonus(RewardShaping):
    """Adds `bonus` for each step that does not end its episode."""

    def __init__(self, env: BatchedEnv, bonus: float = 0.01) -> None:
        super().__init__(env)
        self.bonus = bonus

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return rewards + self.bonus * ~ends


register_wrapper("time_bonus", TimeBonus)
