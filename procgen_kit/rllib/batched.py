"""The base class for custom algorithms, which sample a whole batch and pass it to a policy."""

import functools
from typing import Any, ClassVar

import tree
from ray.rllib.policy.sample_batch import SampleBatch

from evaluator.documents.errors import Failure, InputError
from procgen_kit.learning.network import Network
from procgen_kit.learning.objective import overrides
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy


class BatchedAlgorithm(KitAlgorithm):
    """An on-policy training loop. A subclass only needs to set `Policy` and `Settings`."""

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
        network.on_progress = functools.partial(self.heartbeat, "learning")
        if recurrence := network.recurrence:
            length = recurrence.sequence_length(self.fragment_length)
            print(f"Recurrent model: state size {recurrence.state_size}, sequence length {length}")
            self._check_custom_loss(network)

    def _check_custom_loss(self, network: Network) -> None:
        """Refuse a hook that cannot work, unless a stored run has already trained without it."""
        model = network.model
        if getattr(model, "resets_itself", False) or not overrides(model, "custom_loss"):
            return
        problem = (
            "this recurrent model runs one time step at a time, so its custom_loss would see only "
            "the last. Return the loss as an extra output (docs/models.md), or use `run: PPO`."
        )
        if not self.spec.checkpoint:
            raise InputError(problem)
        print(f"Note: custom_loss and metrics are not called, because {problem}")
        network.calls_model_hooks = False

    def training_step(self) -> dict[str, Any]:
        batch = self.sample()
        self.before_learning(batch)
        policy = self.get_policy()
        returned = policy.learn_on_batch(batch) or {}
        if not self.counters.iteration and policy.network.skipped_model_losses:
            print(
                "Note: the model's own losses are not trained, because the policy does not call "
                "self.network.backward, which adds them."
            )
        return {"default_policy": {"learner_stats": _numbers(returned)}}

    def sample(self) -> SampleBatch:
        """Sample a batch, flattened from [T, N] to the T × N rows that `SampleBatch` expects."""
        columns = self.sample_fragment()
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
