"""Stable-Baselines3's PPO, on a `VecEnv` over the batched engine."""

from typing import Any

import marks
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from peers.games import ACTIONS, FRAMES, Games
from peers.trunk import Trunk

r = marks.recipe()


class Features(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, r.model.custom_model_config.hidden_size)
        self.trunk = Trunk(r)

    def forward(self, x: Any) -> Any:
        return self.trunk(x)


class Envs(VecEnv):
    def __init__(self) -> None:
        self._games = Games(r)
        super().__init__(r.num_envs_per_env_runner, FRAMES, ACTIONS)

    def reset(self) -> Any:
        return self._games.frames

    def step_async(self, actions: Any) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> Any:
        return *self._games.step(self._actions), [{} for _ in range(self.num_envs)]

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr  # Abstract, and never needed.


ppo = PPO(
    "CnnPolicy",
    VecNormalize(Envs(), norm_obs=False, gamma=r.reward_norm_gamma),
    learning_rate=r.lr,
    n_steps=r.rollout_fragment_length,
    batch_size=r.minibatch_size,
    n_epochs=r.num_epochs,
    gamma=r.gamma,
    gae_lambda=getattr(r, "lambda"),
    clip_range=r.clip_param,
    clip_range_vf=r.vf_clip_param,
    ent_coef=r.entropy_coeff,
    vf_coef=r.vf_loss_coeff / 2,
    max_grad_norm=r.grad_clip,
    policy_kwargs={"features_extractor_class": Features, "net_arch": [], "ortho_init": False},
    device=r.device,
)
while True:
    marks.mark(ppo.learn(1, reset_num_timesteps=False).num_timesteps)
