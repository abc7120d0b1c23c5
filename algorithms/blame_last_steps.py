"""A reward transform: it sees how an episode ended, which a wrapper learns too late."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveInt

from procgen_kit.plugins.catalogue import register_reward_transform
from procgen_kit.sampling.trajectories import Trajectory


def blame_last_steps(
    trajectories: list[Trajectory], steps: PositiveInt = 8, penalty: NonNegativeFloat = 1.0
) -> list[NDArray[Any]]:
    """Where an episode ends with no reward, its last `steps` steps share `penalty` evenly."""
    blamed = []
    for trajectory in trajectories:
        rewards = np.array(trajectory["rewards"])
        if not trajectory.cut_at_end and rewards[-1] <= 0:
            rewards[-steps:] -= penalty / min(steps, len(trajectory))
        blamed.append(rewards)
    return blamed


register_reward_transform("blame_last_steps", blame_last_steps)
