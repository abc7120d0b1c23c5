"""The inverse-dynamics auxiliary loss, which predicts the previous action."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from ray.rllib.models import ModelCatalog
from torch import nn

from algorithms.auxiliary import one_row_per_step
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.rllib.policy import ActorCritic
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.batched import BatchedWrapper

ENABLED = "config.inverse_dynamics_coeff=1"


class Echo(BatchedWrapper):
    """The frame's colour shows the last action if `truthful`, and is random otherwise."""

    def __init__(self, env, truthful: bool):
        super().__init__(env)
        self.observation_space, self.action_space = Box(0, 255, (1, 1, 3), np.uint8), Discrete(3)
        self.truthful, self.rng = truthful, np.random.default_rng(0)

    def reset(self):
        return np.zeros((self.num_envs, 1, 1, 3), np.uint8)

    def step(self, actions):
        _, rewards, ends = self.env.step(actions)
        shown = actions if self.truthful else self.rng.integers(3, size=self.num_envs)
        return 255 * np.eye(3, dtype=np.uint8)[shown][:, None, None], 0 * rewards, ends


class StepByStep(nn.Module):
    state_size = 16

    def __init__(self, outputs):
        super().__init__()
        self.cell, self.policy = nn.RNNCell(3, 16), nn.Linear(16, outputs)

    def forward(self, frames, state):
        state = self.cell(frames.flatten(1) / 255, state)
        return self.policy(state)[:, :3], state[:, 0], state


class StepByStepModel(ActorCritic):
    def build(self, observation_space, num_actions, extra_outputs=0):
        return StepByStep(num_actions + extra_outputs)


@pytest.fixture(autouse=True, scope="module")
def _plugins():
    register_wrapper("echo", Echo)
    ModelCatalog.register_custom_model("step_by_step", StepByStepModel)


@pytest.mark.parametrize(
    "truthful, model",
    [
        (True, "{custom_model_config: {channels: [16], blocks: 0, hidden_size: 16}}"),
        (False, "{custom_model_config: {channels: [16], blocks: 0, hidden_size: 16}}"),
        (True, "{custom_model: step_by_step, max_seq_len: 4}"),
    ],
)
def test_the_loss_falls_only_if_the_frame_shows_the_action(train, truthful, model):
    echo = f"config.wrappers=[echo: {{truthful: {truthful}}}]"
    training = ("config.lr=2e-2", "config.entropy_coeff=1", "config.num_epochs=6")
    algorithm = train(ENABLED, echo, f"config.model={model}", *training)
    loss = read_metrics(algorithm.spec.run.path)[-1]["learner"]["inverse_dynamics_loss"]
    assert loss < 0.2 if truthful else loss > 0.9  # Chance level is log(3).


def test_the_prediction_head_is_saved_and_resumed(train, build):
    (before,) = train(ENABLED).policy.model.inverse_dynamics_heads
    resumed = build(ENABLED, "stop.timesteps_total=512", resume=True).policy
    assert torch.equal(resumed.model.inverse_dynamics_heads[0].weight, before.weight)


def test_each_ensemble_member_trains_a_prediction_head(train):
    members = "{members: [{channels: [4], blocks: 0}, {channels: [4], blocks: 0, hidden_size: 8}]}"
    model = f"config.model={{custom_model: impala_ensemble, custom_model_config: {members}}}"
    algorithm = train(ENABLED, model, "config.wrappers=[echo: {truthful: true}]")
    heads = algorithm.policy.model.inverse_dynamics_heads
    assert [(h.in_features, bool(h.weight.grad.any())) for h in heads] == [(256, True), (8, True)]


@pytest.mark.parametrize("shape", [(16, 4), (2, 4, 4), (3, 4)])
def test_a_policy_head_without_one_input_row_per_step_has_no_features(shape):
    assert one_row_per_step([torch.zeros(shape)], rows=8) is None


def test_a_model_with_no_policy_head_is_rejected_with_a_fix(build):
    model = "config.model={custom_model: step_by_step, custom_model_config: {extra_outputs: 1}}"
    with pytest.raises(ValueError, match="inverse_dynamics needs a policy head"):
        build(ENABLED, "config.wrappers=[echo: {truthful: true}]", model)


@pytest.mark.parametrize("run", ["BatchedPPO", "BatchedPPG"])
def test_combining_previous_action_with_the_loss_prints_a_warning(cli, root, run):
    command = ["validate", root / "experiments/strong.yaml", f"--set=run={run}"]
    given = "--set=config.model.custom_model_config.previous_action=true"
    off = "--set=config.inverse_dynamics_coeff=0"
    for flags, noted in [([given], True), ([], False), ([given, off], False)]:
        status, printed = cli(*command, *flags)
        assert (status, "teaches nothing" in printed) == (0, noted), printed
