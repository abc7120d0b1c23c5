"""The base class for custom algorithms, which sample a whole batch and pass it to a policy."""

import functools
from typing import Any, ClassVar

import tree
from ray.rllib.policy.sample_batch import SampleBatch

from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy


class BatchedAlgorithm(KitAlgorithm):
    """An on-policy training loop. A subclass only needs to set `Policy` and `Settings`."""

    Policy: ClassVar[type[BatchedPolicy]]

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type[BatchedPolicy]:
        return cls.Policy

    def setup(self, config: Any) -> None:
        super().setup(config)
        network = self.get_policy().network
        network.on_progress = functools.partial(self.heartbeat, "learning")
        if recurrence := network.recurrence:
            length = recurrence.sequence_length(self.fragment_length)
            print(f"Recurrent model: state size {recurrence.state_size}, sequence length {length}")

    def training_step(self) -> dict[str, Any]:
        batch = self.sample()
        self.before_learning(batch)
        return {"default_policy": self.get_policy().learn_on_batch(batch)}

    def sample(self) -> SampleBatch:
        """Sample a batch, flattened from [T, N] to the T × N rows that `SampleBatch` expects."""
        columns = self.sample_fragment()
        return SampleBatch(tree.map_structure(lambda a: a.reshape(-1, *a.shape[2:]), columns))
