"""An example reward transform. Unlike a wrapper, it can change the rewards of earlier steps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveInt

from procgen_kit.plugins.catalogue import register_reward_transform
from procgen_kit.sampling.trajectories import Trajectory


def blame_last_steps(
    trajectories: list[Trajectory], steps: PositiveInt = 8, penalty: NonNegativeFloat = 1.0
) -> list[NDArray[Any]]:
    """If an episode's last reward is <= 0, spread -`penalty` over its last `steps` in the batch."""
    new_rewards = []
    for trajectory in trajectories:
        rewards = np.array(trajectory["rewards"])
        if not trajectory.cut_at_end and rewards[-1] <= 0:
            rewards[-steps:] -= penalty / min(steps, len(trajectory))
        new_rewards.append(rewards)
    return new_rewards


register_reward_transform("blame_last_steps", blame_last_steps)
