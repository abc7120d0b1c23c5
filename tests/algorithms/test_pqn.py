"""PQN, the example of a hand-written policy with its own exploration."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedWrapper
from procgen_kit.sampling.sampler import EnvState


class TwoRooms(BatchedWrapper):
    """Action 1 leads from the dark room to the light one, where action 0 wins. Others end it."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = Box(0, 255, (1, 1, 3), np.uint8), Discrete(2)
        self.light = np.zeros(self.num_envs, bool)

    def reset(self):
        return np.repeat(self.light, 3).reshape(-1, 1, 1, 3).astype(np.uint8) * 255

    def step(self, actions):
        self.env.step(actions)
        rewards = (self.light & (actions == 0)).astype(np.float32)
        self.light = ~self.light & (actions == 1)
        return self.reset(), rewards, ~self.light


def test_it_learns_the_optimal_q_values_from_random_play(train):
    register_wrapper("two_rooms", TwoRooms)
    flags = ["wrappers=[two_rooms]", "exploration_epsilon=1", "gamma=0.5", "lambda=0", "lr=1e-2"]
    flags += [
        "num_epochs=6",
        "model.custom_model_config={channels: [8], blocks: 0, hidden_size: 16}",
    ]
    run = train("run=PQN", "stop.timesteps_total=768", *(f"config.{x}" for x in flags))
    frames = np.array([0, 255], np.uint8).repeat(3).reshape(2, 1, 1, 3)
    inputs = {"obs": frames, "prev_actions": np.zeros(2, int), "episode_starts": np.ones(2, bool)}
    q_values = run.policy.network.act(inputs)[0]
    torch.testing.assert_close(q_values, torch.tensor([[0, 0.5], [1, 0]]), atol=0.07, rtol=0)


@pytest.mark.parametrize(
    ("now", "exploring", "epsilon"), [(0, True, 1), (50, True, 0.6), (50, False, 0.01)]
)
def test_it_is_epsilon_greedy_by_its_schedule_unless_it_is_scored(build, now, exploring, epsilon):
    run = build("run=PQN", "config.exploration_epsilon_schedule=[[0, 1], [100, 0.2]]")
    policy, inputs = run.policy, EnvState(run.envs.env).inputs
    policy.now, policy.exploring = now, exploring
    q_values, (logits, values) = policy.network.act(inputs)[0], policy.act(inputs)
    best = q_values == values[:, None]
    assert best.sum(1).tolist() == [1] * 4
    torch.testing.assert_close(logits.softmax(1), epsilon / 15 + (1 - epsilon) * best)
