"""The auxiliary loss that predicts the next few steps' rewards and failures."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from algorithms.auxiliary.outcome_prediction import outcomes
from algorithms.running_std import RunningStd
from procgen_kit.learning.heads import trunk_matrices
from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.batched import BatchedWrapper

ENABLED = "config.outcome_prediction_coeff=1"


class Forecast(BatchedWrapper):
    """Each step ends an episode with a random reward, which the frame foretells if `truthful`."""

    def __init__(self, env, truthful: bool):
        super().__init__(env)
        self.observation_space = Box(0, 255, (1, 1, 2), np.uint8)
        self.truthful, self.rng = truthful, np.random.default_rng(0)

    def reset(self):
        self.env.reset()
        return self.frames()

    def frames(self):
        self.rewards, other = self.rng.integers(2, size=(2, self.num_envs))
        shown = self.rewards if self.truthful else other
        return 255 * np.eye(2, dtype=np.uint8)[shown][:, None, None]

    def step(self, actions):
        self.env.step(actions)
        rewards = self.rewards.astype(np.float32)
        return self.frames(), rewards, np.ones(self.num_envs, bool)


def test_outcomes_are_discounted_sums_that_stop_at_an_episodes_end():
    rewards = torch.tensor([0.0, 2, 0, 0, 1])[:, None]
    ends = torch.tensor([False, False, True, False, True])[:, None]  # A failure, then a success.
    expected = [
        [1.2, 2, 0, 0.6, 1],
        [1.7, 2, 0, 0.85, 1],
        [0.36, 0.6, 1, 0, 0],
        [0.7225, 0.85, 1, 0, 0],
    ]
    torch.testing.assert_close(outcomes(rewards, ends)[:, 0].T, torch.tensor(expected))


def test_the_running_std_averages_the_first_batches_evenly_and_then_forgets():
    std = RunningStd(decay=0.5)
    found = [std(torch.tensor([-size, size])).square().item() for size in (2.0, 4.0, 0.0, 0.0)]
    assert found == pytest.approx([4, 10, 5, 2.5])


@pytest.mark.parametrize("truthful", [True, False])
def test_the_loss_falls_only_if_the_frame_foretells_the_outcome(train, truthful):
    register_wrapper("forecast", Forecast)
    algorithm = train(
        ENABLED,
        f"config.wrappers=[forecast: {{truthful: {truthful}}}]",
        "config.model={custom_model_config: {channels: [16], blocks: 0, hidden_size: 16}}",
        *("config.lr=2e-2", "config.num_epochs=6", "config.normalize_rewards=false"),
    )
    loss = read_metrics(algorithm.spec.run.path)[-1]["learner"]["outcome_prediction_loss"]
    assert loss < 0.1 if truthful else loss > 0.8  # Predicting the mean gives about 1.


def test_auxiliary_heads_are_neither_policy_heads_nor_in_the_trunk(build):
    plain = build().policy.model
    model = build(ENABLED, "config.inverse_dynamics_coeff=1").policy.model
    assert len(model.outcome_prediction_heads) == len(model.inverse_dynamics_heads) == 1
    assert len(trunk_matrices(model, 15)) == len(trunk_matrices(plain, 15))
