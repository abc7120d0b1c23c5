"""Stable-Baselines3's PPO on the Gymnasium env, trained on some levels and tested on the others.

.venv/bin/python -m pip install stable-baselines3==2.7.1
.venv/bin/python examples/gymnasium/sb3_ppo.py --game fruitbot --levels 200 --steps 1000000
"""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--game", default="starpilot")
parser.add_argument("--levels", type=int, default=1, help="the number of training levels")
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--episodes", type=int, default=100, help="in the final test")
options = parser.parse_args()
env_id = f"procgen_kit.gym:procgen/{options.game}-v0"

envs = make_vec_env(env_id, n_envs=16, seed=0, env_kwargs={"num_levels": options.levels})
model = PPO(
    "CnnPolicy",
    VecNormalize(envs, norm_obs=False),
    n_steps=64,
    batch_size=256,
    n_epochs=2,
    learning_rate=5e-4,
    ent_coef=0.01,
    seed=0,
    verbose=1,
)
model.learn(options.steps)

test_envs = make_vec_env(env_id, n_envs=4, seed=1, env_kwargs={"start_level": options.levels})
mean, _ = evaluate_policy(model, test_envs, options.episodes, deterministic=False)
print(f"Mean return on unseen levels: {mean:.2f}")
