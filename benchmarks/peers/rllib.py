"""RLlib's stock PPO, on the one API stack that has both torch and TensorFlow.

Its one process has all the cores and a `VectorEnv` over the batched engine, and frames stay uint8.
"""

from typing import Any

import marks
import numpy as np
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


def train(r: Any, framework: str, model: type) -> None:
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20)
    register_env("procgen", lambda _: Envs(r))
    threads = {"intra_op_parallelism_threads": r.threads, "inter_op_parallelism_threads": r.threads}
    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .framework(framework, local_tf_session_args=threads)
        .environment("procgen", disable_env_checking=True)
        .env_runners(
            num_env_runners=0,
            num_envs_per_env_runner=r.num_envs_per_env_runner,
            rollout_fragment_length=r.rollout_fragment_length,
        )
        .resources(num_gpus=int(r.device == "cuda"))
        .experimental(_disable_preprocessor_api=True)
        .training(
            model={"custom_model": model},
            train_batch_size=r.num_envs_per_env_runner * r.rollout_fragment_length,
            minibatch_size=r.minibatch_size,
            num_epochs=r.num_epochs,
            lr=r.lr,
            gamma=r.gamma,
            lambda_=getattr(r, "lambda"),
            clip_param=r.clip_param,
            vf_loss_coeff=r.vf_loss_coeff / 2,
            entropy_coeff=r.entropy_coeff,
            kl_coeff=r.kl_coeff,
            grad_clip=r.grad_clip,
        )
    )
    algorithm = config.build_algo()
    while True:
        marks.mark(algorithm.train()["num_env_steps_sampled"])
