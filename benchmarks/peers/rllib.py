"""RLlib's stock PPO, on the old API stack, which alone supports both torch and TensorFlow.

One process uses all the cores and a `VectorEnv` over the batched engine. Frames stay uint8.
"""

from typing import Any

import numpy as np
import progress_log
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.vector_env import VectorEnv
from ray.tune.registry import register_env

from peers.games import ACTIONS, FRAMES, Games


class Envs(VectorEnv):
    def __init__(self, recipe: Any) -> None:
        super().__init__(FRAMES, ACTIONS, recipe.num_envs_per_env_runner)
        self._games = Games(recipe)

    def vector_reset(self, **_: Any) -> Any:
        return list(self._games.frames), [{} for _ in range(self.num_envs)]

    def reset_at(self, index: int, **_: Any) -> Any:
        return self._games.frames[index], {}

    def vector_step(self, actions: Any) -> Any:
        frames, rewards, ends = self._games.step(np.asarray(actions))
        infos: list[Any] = [{} for _ in frames]
        return list(frames), rewards.tolist(), ends.tolist(), [False] * len(frames), infos


def train(recipe: Any, framework: str, model: type) -> None:
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20)
    register_env("procgen", lambda _: Envs(recipe))
    threads = {f"{pool}_op_parallelism_threads": recipe.threads for pool in ("intra", "inter")}
    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .framework(framework, local_tf_session_args=threads)
        .environment("procgen", disable_env_checking=True)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=recipe.num_envs_per_env_runner,
            rollout_fragment_length=recipe.rollout_fragment_length,
        )
        .resources(num_gpus=int(recipe.device == "cuda"))
        .experimental(_disable_preprocessor_api=True)
        .training(
            model={"custom_model": model},
            train_batch_size=recipe.num_envs_per_env_runner * recipe.rollout_fragment_length,
            minibatch_size=recipe.minibatch_size,
            num_epochs=recipe.num_epochs,
            lr=recipe.lr,
            gamma=recipe.gamma,
            lambda_=getattr(recipe, "lambda"),
            clip_param=recipe.clip_param,
            vf_loss_coeff=recipe.vf_loss_coeff / 2,
            entropy_coeff=recipe.entropy_coeff,
            kl_coeff=recipe.kl_coeff,
            grad_clip=recipe.grad_clip,
        )
    )
    algorithm = config.build_algo()
    while True:
        progress_log.log_steps(algorithm.train()["num_env_steps_sampled"])
