"""Penalise the end of an episode, unless its last step has a positive reward, as a win does."""

from typing import Any

from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedEnv, Ends, Observations, Rewards, RewardShaping


class DeathPenalty(RewardShaping):
    """Subtracts `penalty` from an episode's last reward if that reward is not positive.

    The engine does not report why an episode ended, but every win is rewarded. A time-out is
    penalised too. List this wrapper before any that adds a bonus, which could look like a win.
    """

    def __init__(self, env: BatchedEnv, penalty: NonNegativeFloat = 1.0) -> None:
        super().__init__(env)
        self.penalty = penalty

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        return rewards - self.penalty * (ends & (rewards <= 0))


register_wrapper("death_penalty", DeathPenalty)
