"""Reward normalisation and clipping for training. Logged returns use the raw rewards."""

import math
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.sampling.batched import Actions, BatchedEnv, BatchedWrapper, Transition


@dataclass(frozen=True)
class Moments:
    """A running mean and variance. The initial variance of 1 (tiny weight) avoids dividing by 0."""

    mean: float = 0.0
    variance: float = 1.0
    count: float = 1e-4

    def including(self, samples: NDArray[np.float64]) -> "Moments":
        """Return the moments updated with `samples`, by Chan et al.'s (1979) parallel formula."""
        count = self.count + len(samples)
        share = len(samples) / count
        delta = float(samples.mean()) - self.mean
        within = (1 - share) * self.variance + share * float(samples.var())
        return Moments(self.mean + share * delta, within + share * (1 - share) * delta**2, count)


class NormalizeRewards(BatchedWrapper):
    """Divides rewards by the running standard deviation of the envs' discounted returns."""

    def __init__(self, env: BatchedEnv, gamma: float) -> None:
        super().__init__(env)
        self._gamma = gamma
        self._moments = Moments()
        self._returns = np.zeros(env.num_envs)  # Not saved: a resumed run starts new episodes.

    def step(self, actions: Actions) -> Transition:
        observations, rewards, ends = self.env.step(actions)
        self._returns = self._gamma * self._returns + rewards
        self._moments = self._moments.including(self._returns)
        self._returns[ends] = 0
        return observations, rewards / math.sqrt(self._moments.variance + 1e-8), ends

    def state_dict(self) -> dict[str, float]:
        return asdict(self._moments)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._moments = Moments(**state)


class ClipRewards(BatchedWrapper):
    def __init__(self, env: BatchedEnv, bound: float) -> None:
        super().__init__(env)
        self._bound = bound

    def step(self, actions: Actions) -> Transition:
        observations, rewards, ends = self.env.step(actions)
        return observations, np.clip(rewards, -self._bound, self._bound), ends


class SignOfRewards(BatchedWrapper):
    def step(self, actions: Actions) -> Transition:
        observations, rewards, ends = self.env.step(actions)
        return observations, np.sign(rewards), ends


def with_training_rewards(env: BatchedEnv, settings: AlgorithmSettings) -> BatchedEnv:
    if settings.normalize_rewards:
        env = NormalizeRewards(env, settings.reward_norm_gamma)
    if settings.clip_rewards is True:
        env = SignOfRewards(env)
    elif settings.clip_rewards:
        env = ClipRewards(env, settings.clip_rewards)
    return env
