"""RLlib's IMPALA and APPO, changed to learn between batches instead of in a learner thread.

A thread could not be stopped in time for a checkpoint, and would make runs irreproducible. V-trace
is still needed: every minibatch after the first in a batch was sampled by an older policy.
"""

from typing import Any

import numpy as np
from ray.rllib.algorithms import appo, impala
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder

from evaluator.games.interface import BudgetSpent
from procgen_kit.learning.network import Columns
from procgen_kit.rllib.stock.algorithm import (
    AdaptiveKL,
    StockAlgorithm,
    TorchAdapter,
    copy_settings,
    policy_class,
)


class _VTrace(StockAlgorithm):
    @classmethod
    def configure(cls, config: Any) -> Any:
        caps = "vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold"
        config = copy_settings(super().configure(config), "num_epochs", "vf_loss_coeff", *caps)
        return config.training(learner_queue_timeout=0.1)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._learner_thread.stopped = True
        self._learner_thread.learner_queue_size.push(0)  # RLlib warns if this statistic is empty.

    def sample_fragment(self) -> Columns:
        """Sample a fragment. The loss needs full ones, so drop one cut short by the step limit."""
        fragment = super().sample_fragment()
        if len(fragment["actions"]) < self.settings.rollout_fragment_length:
            raise BudgetSpent
        return fragment

    def to_sample_batch(self, fragment: Columns) -> SampleBatch:
        """Add a constant `agent_index`, so that RLlib sees a single agent and does not pad."""
        agent_index = np.zeros_like(fragment["actions"])
        return super().to_sample_batch(fragment | {"agent_index": agent_index})

    def _training_step_old_api_stack(self) -> Any:
        batch, results = self.sample(), LearnerInfoBuilder()
        self._counters[NUM_ENV_STEPS_SAMPLED] += len(batch)
        length = self.settings.rollout_fragment_length
        size = max(1, self.settings.minibatch_size // length) * length
        for _ in range(self.settings.num_epochs):
            for start in range(0, len(batch), size):
                minibatch = batch[start : start + size].as_multi_agent()
                results.add_learn_on_batch_results_multi_agent(
                    self.env_runner.learn_on_batch(minibatch)
                )
        return results.finalize()


class StockIMPALA(_VTrace, impala.IMPALA):
    LOSS_IS_SUM = True

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        return policy_class(_adapter_for(config), impala.IMPALA.get_default_policy_class(config))


class StockAPPO(_VTrace, appo.APPO):
    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        base = appo.APPO.get_default_policy_class(config)
        return policy_class(AdaptiveKL, _adapter_for(config), base)

    @classmethod
    def configure(cls, config: Any) -> Any:
        keys = "clip_param", "use_kl_loss", "kl_coeff", "kl_target"
        return copy_settings(super().configure(config), *keys)


def _adapter_for(config: Any) -> type:
    if config["framework"] == "torch":
        return TorchAdapter
    from procgen_kit.rllib.stock.tensorflow import TensorFlowAdapter

    return TensorFlowAdapter
