"""Games in two halves, each with its own wrappers, so that one can step while the other acts."""

import numpy as np
import tree
from numpy.typing import NDArray

from procgen_kit.sampling.batched import BatchedEnv, Observations, Transition


class Halves(BatchedEnv):
    """The sampler takes it apart. To anything else it is one env."""

    def __init__(self, first: BatchedEnv, second: BatchedEnv) -> None:
        self.envs = first, second
        self.parts = [(slice(first.num_envs), first), (slice(first.num_envs, None), second)]
        self.num_envs = first.num_envs + second.num_envs
        self.observation_space, self.action_space = first.observation_space, first.action_space

    def reset(self) -> Observations:
        return _joined([env.reset() for env in self.envs])

    def step(self, actions: NDArray[np.int64]) -> Transition:
        return _joined([env.step(actions[slots]) for slots, env in self.parts])


def _joined(halves: list[Observations]) -> Observations:
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *halves)
