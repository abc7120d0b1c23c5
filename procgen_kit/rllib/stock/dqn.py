"""RLlib's DQN with the Rainbow options (Hessel et al., 2018), and its n-step transitions."""

import math
from contextlib import closing
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms import dqn
from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values
from ray.rllib.models.torch.modules.noisy_layer import NoisyLayer
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import replay_buffers
from ray.rllib.utils.metrics import LAST_TARGET_UPDATE_TS, NUM_ENV_STEPS_SAMPLED
from ray.rllib.utils.metrics.learner_info import LearnerInfoBuilder
from torch import Tensor
from torch.nn import functional

from evaluator.documents.errors import InputError
from evaluator.limits.capacity import total_memory
from evaluator.limits.memory import GIB
from evaluator.rules.rules import load_rules
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.columns import Columns, select_rows
from procgen_kit.learning.schedules import scheduled
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.rllib.stock.algorithm import (
    StockAlgorithm,
    TorchAdapter,
    by_env,
    copy_settings,
    policy_class,
)
from procgen_kit.rllib.stock.model import MASKED_LOGIT
from procgen_kit.sampling.games import BlankSource
from procgen_kit.sampling.make_env import EnvFactory, make_env

_REPLAY_OVERHEAD = 2500  # Bytes per stored step, for the SampleBatch object that RLlib keeps.


class QValues:
    model: Any
    update_target: Any

    def __init__(self, *arguments: Any) -> None:
        """Reinitialise the noisy layers as in Fortunato et al. (2018). RLlib sets all their weights
        to the same large value, from which they do not learn."""
        super().__init__(*arguments)
        for layer in (each for each in self.model.modules() if isinstance(each, NoisyLayer)):
            layer.w.data.uniform_(-1, 1).div_(math.sqrt(layer.in_size))
            layer.sigma_w.data.fill_(layer.sigma0 / math.sqrt(layer.in_size))
        self.update_target()

    def outputs(self, inputs: Columns) -> tuple[Tensor, Tensor]:
        q_values = compute_q_values(self, self.model, {"obs": inputs["obs"]})[0]
        return q_values, q_values.amax(1)


class EpsilonGreedy:
    """Converts Q-values to logits whose softmax is the epsilon-greedy action distribution."""

    settings: Any
    now: float
    exploring: bool
    runner = 0

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        q_values, values = super().act(inputs)  # type: ignore[misc]
        count, actions = q_values.shape
        epsilon = self.epsilons(count)[:, None]
        best = functional.one_hot(q_values.argmax(1), actions)
        allowed = q_values > MASKED_LOGIT
        uniform = allowed / allowed.sum(1, keepdim=True)
        return (best * (1 - epsilon) + epsilon * uniform).clamp(min=1e-30).log(), values

    def epsilons(self, count: int) -> Tensor:
        s = self.settings
        if not self.exploring:
            return torch.full((count,), s.final_epsilon)
        if s.epsilon_per_env:  # As in Ape-X (Horgan et al., 2018).
            positions = (self.runner + (torch.arange(count) + 0.5) / count) / max(
                1, s.num_env_runners
            )
            return 0.4 ** (1 + 7 * positions)
        schedule = ((0, s.initial_epsilon), (s.epsilon_timesteps, s.final_epsilon))
        return torch.full((count,), scheduled(s.final_epsilon, schedule, self.now))


class StockDQN(StockAlgorithm, dqn.DQN):
    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        base = dqn.DQN.get_default_policy_class(config)
        if config["framework"] == "torch":
            return policy_class(EpsilonGreedy, QValues, TorchAdapter, base)
        from procgen_kit.rllib.stock import tensorflow as tf

        return policy_class(EpsilonGreedy, tf.QValues, tf.TensorFlowAdapter, base.as_eager())

    @classmethod
    def notes(cls, experiment: Experiment, registry: PluginRegistry) -> list[str]:
        s: Any = experiment.config
        notes = [replay_note(experiment, registry)]
        if s.learning_starts >= (limit := experiment.stop.timesteps_total or math.inf):
            notes.append(
                f"this run will make no update: learning_starts is {s.learning_starts:,}, and the "
                f"step limit is {limit:,}. Lower learning_starts."
            )
        return notes

    @classmethod
    def configure(cls, config: Any) -> Any:
        s, config = config.settings, super().configure(config)
        if config.each_model_option:  # RLlib would pass the options to DQN's own layers.
            config.model["custom_model_config"] = {}
        # A placeholder: `_create_local_replay_buffer_if_necessary` builds the real buffer.
        config.replay_buffer_config = {"type": replay_buffers.MultiAgentReplayBuffer}
        config.env_runners(num_envs_per_env_runner=1, rollout_fragment_length=s.n_step)
        keys = ("num_atoms", "v_min", "v_max", "noisy", "sigma0", "dueling", "double_q", "n_step")
        return copy_settings(config, *keys, "target_network_update_freq").training(
            hiddens=list(s.hiddens),
            train_batch_size=s.minibatch_size,
            num_steps_sampled_before_learning_starts=s.learning_starts,
            # RLlib divides this by minibatch_size / n_step to get the updates per `sample` call.
            training_intensity=_updates_per_fragment(s) * s.minibatch_size / s.n_step,
        )

    def setup(self, config: Any) -> None:
        super().setup(config)
        self._pending: Columns | None = None  # The last n steps, awaiting their n-step returns.

    def state_dict(self) -> dict[str, Any]:
        since = self._counters[NUM_ENV_STEPS_SAMPLED] - self._counters[LAST_TARGET_UPDATE_TS]
        return super().state_dict() | {"steps_since_target_update": since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """RLlib's step counter restarts at 0, so that the replay buffer is filled again first."""
        super().load_state_dict(state)
        s = self.settings
        estimate = state["tally"]["steps"] % s.target_network_update_freq
        self._counters[LAST_TARGET_UPDATE_TS] = -state.get("steps_since_target_update", estimate)
        note(
            "checkpoints do not hold RLlib's replay buffer, so updates begin again after "
            f"learning_starts ({s.learning_starts:,}) new steps."
        )

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        """Build the replay buffer. RLlib's version fails on the old API stack for every type."""
        s = self.settings
        if not s.prioritized_replay:
            return replay_buffers.MultiAgentReplayBuffer(s.replay_capacity)
        return replay_buffers.MultiAgentPrioritizedReplayBuffer(
            s.replay_capacity,
            prioritized_replay_alpha=s.prioritized_replay_alpha,
            prioritized_replay_eps=s.prioritized_replay_eps,
        )

    def training_step(self) -> Any:
        s, policy = self.settings, self.get_policy()
        results = LearnerInfoBuilder()
        self._fragments_taken = 0
        while self._fragments_taken < s.fragments:
            policy.now = self.counters.steps  # DQN's schedules advance per fragment, not per batch.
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
        means = {name: np.mean(np.asarray(value)) for name, value in stats.items()}
        return {"default_policy": {"learner_stats": means}}

    def sample(self) -> SampleBatch:
        s, steps = self.settings, self._pending
        while not steps or len(steps["actions"]) <= s.n_step:
            fragment = self.sample_fragment()
            new = {name: fragment[name] for name in ("obs", "actions", "rewards", "terminateds")}
            steps = tree.map_structure(lambda *a: np.concatenate(a), *filter(None, [steps, new]))
            self._fragments_taken += 1
        self._pending = select_rows(steps, slice(-s.n_step, None))
        batch = SampleBatch(by_env(transitions(steps, s.n_step, s.gamma)))
        if not s.prioritized_replay:
            batch["weights"] = np.ones_like(batch["rewards"])
        self.spec.before_learning(batch)
        self._rows_learnt, self._rows_due = 0, _updates_per_fragment(s) * s.minibatch_size
        return batch.compress() if s.compress_observations else batch


def _updates_per_fragment(s: Any) -> int:
    """Return the number of gradient updates to make after each sampled fragment."""
    fragment = s.num_envs * s.rollout_fragment_length
    return max(1, round(s.training_intensity * fragment / s.minibatch_size))


def transitions(steps: Columns, n: int, gamma: float) -> Columns:
    """Convert [T + n, N] steps to [T, N] n-step transitions, which stop at an episode's end."""
    length = len(steps["actions"]) - n
    rewards = np.zeros_like(steps["rewards"][:length])
    ended = np.zeros_like(steps["terminateds"][:length])
    for ahead in range(n):
        rewards += gamma**ahead * steps["rewards"][ahead : ahead + length] * ~ended
        ended |= steps["terminateds"][ahead : ahead + length]
    new_obs = select_rows(steps["obs"], slice(n, None))
    n_step = {"rewards": rewards, "terminateds": ended, "new_obs": new_obs}
    return select_rows(steps, slice(length)) | n_step


def replay_note(experiment: Experiment, registry: PluginRegistry) -> str:
    s: Any = experiment.config
    steps = min(s.replay_capacity, experiment.stop.timesteps_total or math.inf)
    gib = steps * (2 * _observation_bytes(experiment, registry) + _REPLAY_OVERHEAD) / GIB
    text = f"a full replay buffer holds {steps:,} steps of two observations each: {gib:,.1f} GiB"
    text += " before compression, whose effect varies by game." if s.compress_observations else "."
    memories = {"this machine": total_memory() / GIB}
    memories["the rules' instance"] = load_rules("full").instance.memory_gib
    # Allow about 2 GiB for the training process itself.
    if short := [f"{name} has {size:.0f}" for name, size in memories.items() if gib + 2 > size]:
        fix = "" if s.compress_observations else ", or set compress_observations: true"
        text += f"\n  That may not fit: {', and '.join(short)}. Lower replay_capacity{fix}."
    return text


def _observation_bytes(experiment: Experiment, registry: PluginRegistry) -> int:
    try:
        with closing(BlankSource()) as source:
            factory = EnvFactory.of(experiment, registry)
            env = make_env(factory, experiment.config.env_config, source, 1, rollout=False)
            return sum(array.nbytes for array in tree.flatten(env.reset()))
    except Exception as error:
        raise InputError(
            f"the env cannot be built: {locate_error(error, registry.submission)}"
        ) from None
