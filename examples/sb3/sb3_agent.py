"""Stable-Baselines3's PPO on the judge's envs. Run: ./run.sh debug examples/sb3"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from evaluator.proxy import client

NUM_ENVS = 32
CHECKPOINT = Path(os.environ["OUTPUTS_DIR"], "ppo.zip")


class JudgedEnvs(VecEnv):
    """The judge's vector env as a `VecEnv`. Both reset an env in the step that ends its episode."""

    def __init__(self, num_envs: int) -> None:
        self.envs = client.make_vec(num_envs)
        super().__init__(
            num_envs, self.envs.single_observation_space, self.envs.single_action_space
        )

    def reset(self) -> Any:
        return self.envs.reset()[0]

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        frames, rewards, ends, _, _ = self.envs.step(self._actions)
        return frames, rewards, ends, [{} for _ in ends]

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError("The envs are in the judge's process.")

    env_method = set_attr

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def train() -> None:
    terms = client.terms()
    envs = VecNormalize(VecMonitor(JudgedEnvs(NUM_ENVS)), norm_obs=False, gamma=0.999)
    model = PPO(
        "CnnPolicy",
        envs,
        n_steps=min(256, max(2, (terms.steps or 0) // (2 * NUM_ENVS))),  # Even a smoke test learns.
        batch_size=512,
        n_epochs=3,
        learning_rate=5e-4,
        gamma=0.999,
        ent_coef=0.01,
        seed=terms.seed,
        verbose=1,
    )
    with suppress(client.BudgetSpent):  # Raised when the step or time budget is used up.
        model.learn(terms.steps)
    model.save(CHECKPOINT)


def rollout() -> None:
    model, envs = PPO.load(CHECKPOINT), client.make_vec(NUM_ENVS)
    frames, _ = envs.reset()
    actions = np.zeros(NUM_ENVS, int)
    while (live := envs.live).any():  # An env that has played its share needs no forward pass.
        actions[live], _ = model.predict(frames[live])
        frames = envs.step(actions)[0]


if __name__ == "__main__":
    train() if sys.argv[1] == "--train" else rollout()
