"""Stable-Baselines3's PPO, on a `VecEnv` over the batched engine."""

from typing import Any

import numpy as np
import progress_log
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from peers.games import ACTIONS, FRAMES, Games
from peers.trunk import Trunk

recipe = progress_log.read_recipe()


class Features(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, recipe.model.custom_model_config.hidden_size)
        self.trunk = Trunk(recipe)

    def forward(self, x: Any) -> Any:
        return self.trunk(x)


class Envs(VecEnv):
    def __init__(self) -> None:
        self._games = Games(recipe)
        super().__init__(recipe.num_envs_per_env_runner, FRAMES, ACTIONS)

    def reset(self) -> Any:
        return self._games.frames

    def step_async(self, actions: Any) -> None:
        self._actions = np.asarray(actions)

    def step_wait(self) -> Any:
        return *self._games.step(self._actions), [{} for _ in range(self.num_envs)]

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr  # Abstract, but never called.


ppo = PPO(
    "CnnPolicy",
    VecNormalize(Envs(), norm_obs=False, gamma=recipe.reward_norm_gamma),
    learning_rate=recipe.lr,
    n_steps=recipe.rollout_fragment_length,
    batch_size=recipe.minibatch_size,
    n_epochs=recipe.num_epochs,
    gamma=recipe.gamma,
    gae_lambda=getattr(recipe, "lambda"),
    clip_range=recipe.clip_param,
    clip_range_vf=recipe.vf_clip_param,
    ent_coef=recipe.entropy_coeff,
    vf_coef=recipe.vf_loss_coeff / 2,
    max_grad_norm=recipe.grad_clip,
    policy_kwargs={"features_extractor_class": Features, "net_arch": [], "ortho_init": False},
    device=recipe.device,
)
while True:
    progress_log.log_steps(ppo.learn(1, reset_num_timesteps=False).num_timesteps)
