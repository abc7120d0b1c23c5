"""RLlib's IMPALA and APPO. They learn between batches, and not in a thread of their own.

A thread could be neither stopped in time for a checkpoint, nor made to repeat a run. V-trace still
has work to do: each minibatch after a batch's first comes from an older policy.
"""

from typing import Any

import numpy as np
from ray.rllib.algorithms import appo, impala
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder

from evaluator.games.interface import BudgetSpent
from procgen_kit.learning.network import Columns
from procgen_kit.rllib.stock.algorithm import StockAlgorithm, passed_on, policy_class
from procgen_kit.rllib.stock.policy import AdaptiveKL, TorchSide


class _VTrace(StockAlgorithm):
    @classmethod
    def configure(cls, config: Any) -> Any:
        caps = "vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold"
        config = passed_on(super().configure(config), "num_epochs", "vf_loss_coeff", *caps)
        return config.training(learner_queue_timeout=0.1)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._learner_thread.stopped = True
        self._learner_thread.learner_queue_size.push(0)  # RLlib reports on it, and warns of none.

    def sample_fragment(self) -> Columns:
        """The loss takes only whole fragments, so one that the last steps cut short is dropped."""
        fragment = super().sample_fragment()
        if len(fragment["actions"]) < self.fragment_length:
            raise BudgetSpent
        return fragment

    def for_rllib(self, fragment: Columns) -> SampleBatch:
        """RLlib pads no batch that it can see is one agent's."""
        return super().for_rllib(fragment | {"agent_index": np.zeros_like(fragment["actions"])})

    def _training_step_old_api_stack(self) -> Any:
        batch, results = self.sample(), LearnerInfoBuilder()
        self._counters[NUM_ENV_STEPS_SAMPLED] += len(batch)
        size = max(1, self.settings.minibatch_size // self.fragment_length) * self.fragment_length
        for _ in range(self.settings.num_epochs):
            for start in range(0, len(batch), size):
                minibatch = batch[start : start + size].as_multi_agent()
                results.add_learn_on_batch_results_multi_agent(
                    self.env_runner.learn_on_batch(minibatch)
                )
        return results.finalize()


class StockIMPALA(_VTrace, impala.IMPALA):
    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        return policy_class(side_for(config), impala.IMPALA.get_default_policy_class(config))


class StockAPPO(_VTrace, appo.APPO):
    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        return policy_class(
            AdaptiveKL, side_for(config), appo.APPO.get_default_policy_class(config)
        )

    @classmethod
    def configure(cls, config: Any) -> Any:
        own = "clip_param", "use_kl_loss", "kl_coeff", "kl_target"
        return passed_on(super().configure(config), *own)


def side_for(config: Any) -> type:
    if config["framework"] == "torch":
        return TorchSide
    from procgen_kit.rllib.stock.tensorflow import TensorFlowSide

    return TensorFlowSide
