"""Recurrent state is handled correctly in sampling, minibatches and rollouts."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.recurrent_net import RecurrentNetwork
from torch import nn

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.rllib.policy import ActorCritic
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.batched import BatchedWrapper
from procgen_kit.training.loop import train_batch

LSTM = "config.model.custom_model_config.lstm_size=16"


class Recall(BatchedWrapper):
    """A memory task: show one of two colours, then black. Reward recalling the colour at step 5."""

    answers: ClassVar[list[bool]] = []

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = Box(0, 255, (2, 2, 2), np.uint8), Discrete(2)
        self.rng = np.random.default_rng(0)
        self.cues, self.ages = self.rng.integers(2, size=env.num_envs), np.zeros(env.num_envs, int)

    def reset(self):
        shades = 255 * np.eye(2, dtype=np.uint8)[self.cues] * (self.ages == 0)[:, None]
        return np.tile(shades[:, None, None], (2, 2, 1))

    def step(self, actions):
        self.env.step(np.full_like(actions, self.env.idle_action))  # Only to count engine steps.
        ends = self.ages == 4
        correct = ends & (actions == self.cues)
        self.answers += correct[ends].tolist()
        self.ages = np.where(ends, 0, self.ages + 1)
        self.cues = np.where(ends, self.rng.integers(2, size=self.num_envs), self.cues)
        return self.reset(), correct.astype(np.float32), ends


class RLlibGRU(RecurrentNetwork, nn.Module):
    """An RLlib `RecurrentNetwork` whose initial state is not zero."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        nn.Module.__init__(self)
        RecurrentNetwork.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.gru, self.heads = nn.GRU(8, 8, batch_first=True), nn.Linear(8, num_outputs + 1)

    def get_initial_state(self):
        return [torch.ones(8)]

    def forward_rnn(self, inputs, state, seq_lens):
        x, state = self.gru(inputs.flatten(2) / 255, state[0][None])
        self.out = self.heads(x)
        return self.out[..., 1:], [state[0]]

    def value_function(self):
        return self.out[..., 0].flatten()


class StepwiseGRU(nn.Module):
    """A recurrent module that does not take `episode_starts`, so the kit must reset its state."""

    state_size = 8

    def __init__(self):
        super().__init__()
        self.cell, self.heads = nn.GRUCell(8, 8), nn.Linear(8, 3)

    def forward(self, frames, state):
        state = self.cell(frames.flatten(1) / 255, state)
        return self.heads(state)[:, 1:], self.heads(state)[:, 0], state


class StepwiseModel(ActorCritic):
    def build(self, observation_space, num_actions):
        return StepwiseGRU()


@pytest.fixture(autouse=True, scope="module")
def _plugins():
    register_wrapper("recall", Recall)
    ModelCatalog.register_custom_model("rllib_gru", RLlibGRU)
    ModelCatalog.register_custom_model("stepwise", StepwiseModel)


def recall_accuracy(build, cli, *overrides):
    """Train, and return the fraction of correct answers in a rollout.

    The 5-step episodes cross the boundaries of the 8-step sequences and the 16-step batches.
    """
    algorithm = build(
        *(
            "config.wrappers=[recall]",
            "config.model.max_seq_len=8",
            "config.lr=3e-3",
            "checkpoint_freq=4",
            "config.model.custom_model_config.channels=[16]",
            "config.model.custom_model_config.blocks=0",
            "config.vf_clip_param=null",
            "config.num_epochs=4",
        ),
        *("config.num_envs_per_env_runner=16", "config.minibatch_size=128", "config.gamma=0.9"),
        *("config.env_config.env_name=maze", "stop.timesteps_total=32768", *overrides),
    )
    Recall.answers.clear()
    # The time to learn the task varies, so train until it is solved or the step limit is reached.
    while not train_batch(algorithm)["done"] and sum(Recall.answers[-400:]) < 396:
        pass
    Recall.answers.clear()
    status, printed = cli("rollout", algorithm.spec.run.path, "--episodes=2", "--seed=0")
    assert status == 0, printed
    return np.mean(Recall.answers)


@pytest.mark.slow
def test_a_recurrent_policy_solves_a_memory_task_that_the_plain_one_cannot(build, cli):
    assert recall_accuracy(build, cli, LSTM) > 0.95
    assert recall_accuracy(build, cli, "stop.timesteps_total=16384") < 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [["run=PPO", "config.kl_coeff=0"], ["config.num_env_runners=1"]]
)
def test_the_memory_task_is_also_solved_with_rllib_ppo_and_with_an_env_runner(
    build, cli, overrides
):
    assert recall_accuracy(build, cli, LSTM, *overrides) > 0.95


@pytest.mark.parametrize(
    "overrides",
    [
        [LSTM],
        [LSTM, "config.micro_batch_size=5", "config.overlap_sampling=true"],
        [
            LSTM,
            "config.rollout_fragment_length=14",
            "config.model.custom_model_config.channels=[16]",
        ],
        [LSTM, "run=BatchedPPG", "config.aux_interval=2", "config.aux_lr=0"],
        ["config.model={custom_model: rllib_gru}"],
    ],
)
def test_minibatches_reproduce_the_logits_and_values_from_sampling(build, overrides):
    algorithm = build(
        "config.wrappers=[recall]", "config.lr=0", *overrides, "config.model.max_seq_len=8"
    )
    policy = algorithm.policy
    for _ in range(2):
        train_batch(algorithm)
    if "run=BatchedPPG" in overrides:  # Only PPG logs aux_kl, here after its second batch.
        assert read_metrics(algorithm.spec.run.path)[-1]["learner"]["aux_kl"] < 1e-6
    batch, seen = policy.network.load(algorithm.algorithm.sample()), 0
    for steps in policy.network.minibatches(batch, 24, epochs=1):
        logits, values = policy.network.evaluate(steps)
        assert torch.allclose(logits, steps["action_dist_inputs"], atol=1e-5)
        assert torch.allclose(values, steps["vf_preds"], atol=1e-5)
        assert steps["sequence_length"] >= 7 and len(values) <= 24
        seen += len(values)
    assert seen == len(batch["actions"])


@pytest.mark.parametrize("model", [LSTM, "config.model={custom_model: stepwise}"])
def test_state_does_not_carry_over_between_episodes(build, model):
    batch = build("config.wrappers=[recall]", model).algorithm.sample()
    starts = batch["episode_starts"]
    assert len(np.unique(batch["vf_preds"][starts].round(5))) == 2  # One value for each colour.
    assert batch["state"][starts].any()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_lstm_trains_in_half_precision(train, precision):
    overrides = ("config.wrappers=[recall]", LSTM, f"config.precision={precision}")
    assert read_metrics(train(*overrides).spec.run.path)[-1]["learner"]["grad_gnorm"] > 0
