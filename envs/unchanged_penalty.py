"""Discourage actions that do nothing, such as walking into a wall."""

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
    image_space,
)


class UnchangedPenalty(RewardShaping):
    """Penalises a non-final step that leaves the frame unchanged. List it before `frame_stack`."""

    TRANSIENT = ("previous",)  # It belongs to the current episodes, so checkpoints leave it out.

    def __init__(self, env: BatchedEnv, penalty: NonNegativeFloat = 0.01) -> None:
        super().__init__(env)
        image_space(env)  # Raises an error unless the observation is a single image.
        self.penalty = penalty

    def reset(self) -> Observations:
        frames = self.env.reset()
        self.previous = frames.copy()
        return frames

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        unchanged = (observations == self.previous).all(axis=(1, 2, 3))
        self.previous[:] = observations
        return rewards - self.penalty * (unchanged & ~ends)


register_wrapper("unchanged_penalty", UnchangedPenalty)
