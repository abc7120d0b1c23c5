"""The base of hand-written algorithms: sample a whole batch, then hand it to the policy."""

import functools
from typing import Any, ClassVar

import tree
from ray.rllib.policy.sample_batch import SampleBatch

from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.sampling.sampler import Sampler


class BatchedAlgorithm(KitAlgorithm):
    """A subclass names its `Policy` and its `Settings`, and needs nothing else."""

    Policy: ClassVar[type[BatchedPolicy]]

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type[BatchedPolicy]:
        return cls.Policy

    def training_step(self) -> dict[str, Any]:
        batch = self.sample()
        self.before_learning(batch)
        return {"default_policy": self.get_policy().learn_on_batch(batch)}

    def sample(self) -> SampleBatch:
        """[T, N] flattened to T × N rows, since a `SampleBatch` counts along its first axis."""
        columns = self._sampler.sample(self.fragment_length)
        return SampleBatch(tree.map_structure(lambda a: a.reshape(-1, *a.shape[2:]), columns))

    @functools.cached_property
    def _sampler(self) -> Sampler:
        """Made on first use, so that wrappers have their saved state before they are reset."""
        policy = self.get_policy()
        policy.network.on_progress = functools.partial(self.beat, "learning")
        return Sampler(self.env, policy.act, functools.partial(self.beat, "sampling"))
