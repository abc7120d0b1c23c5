"""What RLlib's own algorithms need in order to run on the kit's games, within its limits."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.vector_env import VectorEnv, VectorEnvWrapper

from procgen_kit.learning.network import rows
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.sampling.batched import BatchedEnv


class _StepWhenPolled(VectorEnvWrapper):
    """RLlib sends a batch's next actions before it hands the batch over. Stepping then would spend
    steps that the last batch has no room for, so the step waits until its result is asked for."""

    _actions: Any = None

    def send_actions(self, actions: Any) -> None:
        self._actions = actions

    def poll(self) -> Any:
        if self._actions is not None:
            super().send_actions(self._actions)
        return super().poll()


class VectorAdapter(VectorEnv):
    """A batched env, as RLlib's sampler wants it: one Python object for each env and step."""

    def __init__(self, env: BatchedEnv, on_step: Callable[[], None]) -> None:
        super().__init__(env.observation_space, env.action_space, env.num_envs)
        self._env, self._on_step = env, on_step

    def vector_reset(self, *, seeds: Any = None, options: Any = None) -> tuple[Any, ...]:
        return self._split(self._env.reset()), [{} for _ in range(self.num_envs)]

    def reset_at(self, index: int = 0, *, seed: Any = None, options: Any = None) -> tuple[Any, ...]:
        """The game has already restarted by itself."""
        return self._observations[index], {}

    def vector_step(self, actions: list[int]) -> tuple[Any, ...]:
        observations, rewards, ends = self._env.step(np.asarray(actions, np.int64))
        self._on_step()
        never = [False] * self.num_envs
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        return self._split(observations), rewards.tolist(), ends.tolist(), never, infos

    def to_base_env(self, *args: Any, **kwargs: Any) -> _StepWhenPolled:
        return _StepWhenPolled(self)

    def _split(self, observations: Any) -> list[Any]:
        observations = copy.deepcopy(observations)  # RLlib keeps them; a wrapper may reuse them.
        self._observations = [rows(observations, i) for i in range(self.num_envs)]
        return self._observations


class _Relay(RLlibCallback):
    """Passes RLlib's events on to the algorithm, once that has attached itself."""

    algorithm: "StockAlgorithm"

    def on_sample_end(self, *, samples: Any, **_: Any) -> None:
        self.algorithm.before_learning(samples.as_multi_agent()["default_policy"])

    def on_learn_on_batch(self, *, train_batch: Any, **_: Any) -> None:
        self.algorithm.learning_from(len(train_batch))


class StockAlgorithm(KitAlgorithm):
    """Put it first among the bases of one of RLlib's own on-policy algorithms."""

    def configure(self, config: Any) -> Any:
        envs, length = self.env.num_envs, self.fragment_length
        config.simple_optimizer = True  # The other optimiser gives no word between minibatches.
        return (
            config.environment(env=self.job.experiment.env, disable_env_checking=True)
            .env_runners(num_envs_per_env_runner=envs, rollout_fragment_length=length)
            .training(train_batch_size=envs * length)
            .callbacks(_Relay)
        )

    def setup(self, config: Any) -> None:
        super().setup(config)
        self.env_runner.callbacks.algorithm = self
        self.get_policy().callbacks = self.env_runner.callbacks

    @classmethod
    def playing_policy_class(cls, config: Any) -> Any:
        return BatchedPolicy

    def training_step(self) -> Any:
        self._rows_sampled = self._rows_learnt = 0
        return super().training_step()

    def learning_from(self, count: int) -> None:
        self._check_finite({})  # On the next pass, torch would raise an error of its own.
        self.beat(
            "learning", min(1, self._rows_learnt / self._rows_sampled / self.config.num_epochs)
        )
        self._rows_learnt += count

    def _sampled(self) -> None:
        self._rows_sampled += self.env.num_envs
        self.beat("sampling", min(1, self._rows_sampled / self.config.train_batch_size))

    def _get_env_id_and_creator(self, name: str, config: Any) -> tuple[str, Any]:
        return name, lambda context: VectorAdapter(self.env, self._sampled)
