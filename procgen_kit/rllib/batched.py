"""The base class for custom algorithms, which sample a whole batch and pass it to a policy."""

import functools
from typing import Any, ClassVar

import tree
from ray.rllib.policy.sample_batch import SampleBatch

from evaluator.documents.errors import Failure
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy


class BatchedAlgorithm(KitAlgorithm):
    """Passes each batch to the policy. A subclass only needs to set `Policy` and `Settings`."""

    Policy: ClassVar[type[BatchedPolicy]]

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type[BatchedPolicy]:
        return cls.Policy

    @classmethod
    def configure(cls, config: Any) -> Any:
        """Replace the defaults in RLlib's config that a callback or a subclass may read."""
        for key in ("gamma", "grad_clip", "num_epochs", "minibatch_size"):
            if hasattr(config.settings, key):
                setattr(config, key, getattr(config.settings, key))
        config.train_batch_size = config.settings.batch_size
        return config

    def setup(self, config: Any) -> None:
        super().setup(config)
        network = self.get_policy().network
        network.on_progress = functools.partial(self.spec.heartbeat, "learning")
        if recurrence := network.recurrence:
            length = recurrence.sequence_length(self.settings.rollout_fragment_length)
            print(f"Recurrent model: state size {recurrence.state_size}, sequence length {length}")

    def training_step(self) -> dict[str, Any]:
        policy = self.get_policy()
        policy.on_global_var_update({"timestep": self.counters.steps})
        batch = self.sample()
        self.spec.before_learning(batch)
        stats = _numbers(policy.learn_on_batch(batch) or {})
        return {"default_policy": {"learner_stats": stats}}

    def sample(self) -> SampleBatch:
        """Sample a batch, flattened from [T, N] to the T × N rows that `SampleBatch` expects."""
        columns = self.spec.sample_fragment()
        return SampleBatch(tree.map_structure(lambda a: a.reshape(-1, *a.shape[2:]), columns))


def _numbers(returned: Any) -> dict[str, float]:
    """Return the statistics that `learn_on_batch` returned, under `learner_stats` or directly."""
    try:
        stats = returned.get("learner_stats", returned)
        return {name: float(value) for name, value in stats.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise Failure(
            'learn_on_batch should return {"learner_stats": {name: number, ...}}, with one number '
            f"for each name, not {returned!r:.200}"
        ) from None
