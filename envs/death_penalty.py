"""Penalise the end of an episode, unless the episode was won."""

from typing import Any

from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedEnv, Ends, Observations, Rewards, RewardShaping


class DeathPenalty(RewardShaping):
    """Subtracts `penalty` when an episode ends without a positive reward, including a time-out.

    The engine does not report why an episode ended, but every win is rewarded. List this wrapper
    before any wrapper that adds a bonus.
    """

    def __init__(self, env: BatchedEnv, penalty: NonNegativeFloat = 1.0) -> None:
        super().__init__(env)
        self.penalty = penalty

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return rewards - self.penalty * (ends & (rewards <= 0))


register_wrapper("death_penalty", DeathPenalty)
