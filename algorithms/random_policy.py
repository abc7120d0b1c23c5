"""The smallest possible algorithm: it chooses actions uniformly at random and learns nothing."""

from typing import Any

import torch
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import register_trainable
from torch import Tensor

from procgen_kit.learning.network import Columns
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy


class RandomPolicy(BatchedPolicy):
    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        count = len(inputs["episode_starts"])
        return torch.zeros(count, self.action_space.n), torch.zeros(count)

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        return {"learner_stats": {}}


class Random(BatchedAlgorithm):
    Policy = RandomPolicy


register_trainable("RandomPolicy", Random)
