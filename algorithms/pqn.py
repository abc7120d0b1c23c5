"""PQN (Gallici et al., 2025): Q-learning on many envs, with no replay buffer or target network.

The model's logits are read as Q-values. Layer norm, not a target network, keeps them stable.
"""

from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import register_trainable
from torch import Tensor
from torch.nn import functional

from algorithms.optimizers import ModelOptimizer, OptimizerSettings
from procgen_kit.experiment.settings import Fraction, Schedule
from procgen_kit.learning.advantages import batch_advantages
from procgen_kit.learning.network import Columns, averaged
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy


class PQNSettings(OptimizerSettings):
    rollout_fragment_length: PositiveInt = 32
    num_epochs: PositiveInt = 2
    minibatch_size: PositiveInt = 256
    gamma: Fraction = 0.99
    lambda_: Fraction = Field(0.65, alias="lambda")  # Q(λ): 0 is one-step Q-learning.
    grad_clip: PositiveFloat | None = 10.0
    exploration_epsilon: Fraction = 0.05  # The probability of a random action in training.
    exploration_epsilon_schedule: Schedule | None = None
    evaluation_epsilon: Fraction = 0.01  # The same, in rollouts and tests.


class PQNPolicy(BatchedPolicy):
    settings: PQNSettings

    def setup(self) -> None:
        self.model_optimizer = ModelOptimizer(self.model, self.action_space.n, self.settings)

    def optimizer(self) -> list[torch.optim.Optimizer]:
        return self.model_optimizer.parts

    def epsilon(self) -> float:
        s = self.settings
        if not self.exploring:
            return s.evaluation_epsilon
        return min(1, scheduled(s.exploration_epsilon, s.exploration_epsilon_schedule, self.now))

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        """Return the epsilon-greedy log-probabilities as the logits, and max Q as the value."""
        q_values, _, *state = super().act(inputs)
        values, best = q_values.max(1)
        allowed = q_values.isfinite()  # A model may mask actions with -inf.
        uniform = allowed / allowed.sum(1, keepdim=True)
        greedy = functional.one_hot(best, q_values.shape[1]).float()
        return torch.lerp(greedy, uniform, self.epsilon()).log(), values, *state

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        s = self.settings
        batch = self.network.load(samples)
        # Peng's Q(λ) return is the λ-return of V = max Q, which is V plus its GAE.
        errors = batch_advantages(batch, s.num_envs, s.gamma, s.lambda_)
        batch["targets"] = batch["vf_preds"] + errors

        lr = scheduled(s.lr, s.lr_schedule, self.now)
        history = []
        for minibatch in self.network.minibatches(batch, s.minibatch_size, s.num_epochs):
            stats = self.network.backward(self.losses, minibatch)
            history.append(stats | {"grad_gnorm": self.model_optimizer.step(lr)})
        return {"learner_stats": averaged(history) | {"cur_lr": lr, "epsilon": self.epsilon()}}

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        q_values, _ = self.network(steps)
        chosen = q_values.gather(1, steps["actions"][:, None])[:, 0]
        return {"total_loss": 0.5 * (chosen - steps["targets"]).square(), "mean_q": chosen}


class PQN(BatchedAlgorithm):
    Settings = PQNSettings
    Policy = PQNPolicy


register_trainable("PQN", PQN)
