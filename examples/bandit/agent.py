"""A bandit agent that ignores observations. Run: ./run.sh --evaluate examples/bandit"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from evaluator.proxy import client

checkpoint = Path(os.environ["OUTPUTS_DIR"], "rewards.npy")
rng = np.random.default_rng(client.terms().seed)

if sys.argv[1] == "--train":
    envs, rewards_by_action = client.make_vec(32), np.zeros(15)
    with suppress(client.BudgetSpent):  # Raised when the step or time budget is used up.
        while True:
            actions = rng.integers(15, size=envs.num_envs)
            rewards = envs.step(actions)[1]
            np.add.at(rewards_by_action, actions, rewards)
    np.save(checkpoint, rewards_by_action)
else:
    envs = client.make_vec(min(32, int(os.environ["EPISODES"])))
    weights = np.load(checkpoint).clip(min=0) + 1
    while envs.live.any():  # Until every env has played its share of the episodes.
        envs.step(rng.choice(15, size=envs.num_envs, p=weights / weights.sum()))
