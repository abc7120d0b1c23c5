"""PPO as one loop in the style of CleanRL, on the Gymnasium vector env and Gymnasium's wrappers.

.venv/bin/python examples/gymnasium/single_file_ppo.py --game fruitbot --levels 200 --steps 1000000
"""

import argparse

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics
from torch import Tensor, nn
from torch.distributions import Categorical

NUM_ENVS, LENGTH, MINIBATCH_SIZE, EPOCHS = 32, 32, 256, 2
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--game", default="starpilot")
parser.add_argument("--levels", type=int, default=1, help="the number of training levels")
parser.add_argument("--steps", type=int, default=50_000)
options = parser.parse_args()

env_id = f"procgen_kit.gym:procgen/{options.game}-v0"
games = gymnasium.make_vec(env_id, NUM_ENVS, num_levels=options.levels)
statistics = RecordEpisodeStatistics(games)
envs = NormalizeReward(statistics, GAMMA)

torch.manual_seed(0)
network = nn.Sequential(
    *(nn.Conv2d(3, 32, 8, stride=4), nn.ReLU()),
    *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
    *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(64 * 4 * 4, 256), nn.ReLU()),
    nn.Linear(256, 15 + 1),  # The actions' logits, and the value.
)
optimizer = torch.optim.Adam(network.parameters(), 5e-4, eps=1e-5)


def policy_and_values(frames: Tensor) -> tuple[Categorical, Tensor]:
    outputs = network(frames.permute(0, 3, 1, 2) / 255)
    return Categorical(logits=outputs[:, :-1]), outputs[:, -1]


frames = torch.as_tensor(envs.reset(seed=0)[0])
ended = torch.zeros(NUM_ENVS, dtype=torch.bool)
for steps in range(NUM_ENVS * LENGTH, options.steps + 1, NUM_ENVS * LENGTH):
    rows = []
    with torch.no_grad():
        policy, values = policy_and_values(frames)
        for _ in range(LENGTH):
            # Gymnasium spends the step after an episode's end on the reset, and ignores its action.
            played, actions = ~ended, policy.sample()
            row = (played, frames, actions, policy.log_prob(actions), values)
            frames, rewards, ended = map(torch.as_tensor, envs.step(actions.numpy())[:3])
            policy, next_values = policy_and_values(frames)
            discounts = GAMMA * ~ended
            rows.append((*row, discounts, rewards.float() + discounts * next_values - values))
            values = next_values
    played, *columns, discounts, advantages = map(torch.stack, zip(*rows, strict=True))
    for t in reversed(range(LENGTH - 1)):  # This turns the TD errors into GAE, in place.
        advantages[t] += LAMBDA * discounts[t] * advantages[t + 1]

    batch = [column[played] for column in (*columns, advantages)]
    for _ in range(EPOCHS):
        for index in torch.randperm(len(batch[0])).chunk(NUM_ENVS * LENGTH // MINIBATCH_SIZE):
            images, actions, old_log_probs, old_values, gae = (column[index] for column in batch)
            policy, values = policy_and_values(images)
            value_loss = (values - (old_values + gae)) ** 2
            ratios = (policy.log_prob(actions) - old_log_probs).exp()
            gae = (gae - gae.mean()) / (gae.std() + 1e-8)
            policy_loss = -torch.min(ratios * gae, ratios.clamp(1 - CLIP, 1 + CLIP) * gae)
            optimizer.zero_grad()
            (policy_loss + 0.25 * value_loss - 0.01 * policy.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
    if statistics.return_queue:
        print(f"{steps:,} steps: mean return {np.mean(statistics.return_queue):.2f}", flush=True)
