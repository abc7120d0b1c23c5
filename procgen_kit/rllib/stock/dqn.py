"""RLlib's DQN, with the options of Rainbow (Hessel et al., 2018)."""

import math
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms import dqn
from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values
from ray.rllib.models.torch.modules.noisy_layer import NoisyLayer
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import replay_buffers
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder
from torch import Tensor
from torch.nn import functional

from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.network import Columns, select_rows
from procgen_kit.learning.schedules import scheduled
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.rllib.stock.algorithm import StockAlgorithm, by_env, passed_on, policy_class
from procgen_kit.rllib.stock.policy import TorchSide
from procgen_kit.rllib.stock.replay import replay_note, transitions


class QValues:
    model: Any
    update_target: Any

    def __init__(self, *arguments: Any) -> None:
        """RLlib starts all of a noisy layer's weights at one large value, from which it learns
        nothing. They are drawn anew here, as by Fortunato et al. (2018)."""
        super().__init__(*arguments)
        for layer in (each for each in self.model.modules() if isinstance(each, NoisyLayer)):
            layer.w.data.uniform_(-1, 1).div_(math.sqrt(layer.in_size))
            layer.sigma_w.data.fill_(layer.sigma0 / math.sqrt(layer.in_size))
        self.update_target()

    def outputs(self, inputs: Columns) -> tuple[Tensor, Tensor]:
        q_values = compute_q_values(self, self.model, {"obs": inputs["obs"]})[0]
        return q_values, q_values.amax(1)


class EpsilonGreedy:
    """Gives the kit logits that stand for the best action, or with chance epsilon, for any."""

    settings: Any
    now: float
    runner = 0

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        q_values, values = super().act(inputs)  # type: ignore[misc]
        count, actions = q_values.shape
        epsilon = self.epsilons(count)[:, None]
        best = functional.one_hot(q_values.argmax(1), actions)
        return (best * (1 - epsilon) + epsilon / actions).clamp(min=1e-30).log(), values

    def epsilons(self, count: int) -> Tensor:
        s = self.settings
        if s.epsilon_per_env and self.now < math.inf:  # Ape-X's spread (Horgan et al., 2018).
            places = (self.runner + (torch.arange(count) + 0.5) / count) / max(1, s.num_env_runners)
            return 0.4 ** (1 + 7 * places)
        line = ((0, s.initial_epsilon), (s.epsilon_timesteps, s.final_epsilon))
        return torch.full((count,), scheduled(s.final_epsilon, line, self.now))


class StockDQN(StockAlgorithm, dqn.DQN):
    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        rllibs = dqn.DQN.get_default_policy_class(config)
        if config["framework"] == "torch":
            return policy_class(EpsilonGreedy, QValues, TorchSide, rllibs)
        from procgen_kit.rllib.stock import tensorflow as tf

        return policy_class(EpsilonGreedy, tf.QValues, tf.TensorFlowSide, rllibs.as_eager())

    @classmethod
    def notes(cls, experiment: Experiment, registry: PluginRegistry) -> list[str]:
        return [replay_note(experiment, registry)]

    @classmethod
    def configure(cls, config: Any) -> Any:
        s, config = config.settings, super().configure(config)
        config.replay_buffer_config = {"type": replay_buffers.MultiAgentReplayBuffer}  # See below.
        config.env_runners(num_envs_per_env_runner=1, rollout_fragment_length=s.n_step)
        own = ("num_atoms", "v_min", "v_max", "noisy", "sigma0", "dueling", "double_q", "n_step")
        return passed_on(config, *own, "target_network_update_freq").training(
            hiddens=list(s.hiddens),
            train_batch_size=s.minibatch_size,
            num_steps_sampled_before_learning_starts=s.learning_starts,
            # RLlib divides this by minibatch_size / n_step, to find the updates for each sample.
            training_intensity=_updates(s) * s.minibatch_size / s.n_step,
        )

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._waiting: Columns | None = None  # The last steps, whose next n are still to come.

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        """RLlib's own fails on its old API stack, whatever type it is given."""
        s = self.settings
        if not s.prioritized_replay:
            return replay_buffers.MultiAgentReplayBuffer(s.replay_capacity)
        return replay_buffers.MultiAgentPrioritizedReplayBuffer(
            s.replay_capacity,
            prioritized_replay_alpha=s.prioritized_replay_alpha,
            prioritized_replay_eps=s.prioritized_replay_eps,
        )

    def training_step(self) -> Any:
        s, policy, results = self.settings, self.get_policy(), LearnerInfoBuilder()
        self._fragments_taken = 0
        while self._fragments_taken < s.fragments:
            policy.now = self.counters.steps  # A batch here is only a row of metrics.
            if s.prioritized_replay:
                first, schedule = s.prioritized_replay_beta, s.prioritized_replay_beta_schedule
                beta = scheduled(first, schedule, policy.now)
                self.local_replay_buffer.underlying_buffer_call_args["beta"] = beta
            for info in super().training_step().values():
                results.add_learn_on_batch_results({"learner_stats": info["learner_stats"]})
        stats = results.finalize().get("default_policy", {}).get("learner_stats", {})
        if not s.epsilon_per_env:
            stats["epsilon"] = policy.epsilons(1)
        stats["replay_size"] = len(self.local_replay_buffer)
        return {
            "default_policy": {
                "learner_stats": {k: np.mean(np.asarray(v)) for k, v in stats.items()}
            }
        }

    def sample(self) -> SampleBatch:
        s, steps = self.settings, self._waiting
        while not steps or len(steps["actions"]) <= s.n_step:
            fragment = self.sample_fragment()
            new = {name: fragment[name] for name in ("obs", "actions", "rewards", "terminateds")}
            steps = tree.map_structure(lambda *a: np.concatenate(a), *filter(None, [steps, new]))
            self._fragments_taken += 1
        self._waiting = select_rows(steps, slice(-s.n_step, None))
        batch = SampleBatch(by_env(transitions(steps, s.n_step, s.gamma)))
        if not s.prioritized_replay:
            batch["weights"] = np.ones_like(batch["rewards"])
        self.before_learning(batch)
        self._rows_learnt, self._rows_due = 0, _updates(s) * s.minibatch_size
        return batch.compress() if s.compress_observations else batch


def _updates(s: Any) -> int:
    """After each fragment."""
    fragment = s.num_envs * s.rollout_fragment_length
    return max(1, round(s.training_intensity * fragment / s.minibatch_size))
