"""Discourage an episode's end, unless it is a win."""

from typing import Any

from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    BatchedEnv,
    Ends,
    Observations,
    Rewards,
    RewardShaping,
)


class DeathPenalty(RewardShaping):
    """The engine does not say why an episode ended, but a win comes with a reward.

    So any end without one is penalised, a time-out too. List this before any bonus.
    """

    def __init__(self, env: BatchedEnv, penalty: NonNegativeFloat = 1.0) -> None:
        super().__init__(env)
        self.penalty = penalty

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return rewards - self.penalty * (ends & (rewards <= 0))


register_wrapper("death_penalty", DeathPenalty)
