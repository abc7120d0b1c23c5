"""PQN (Gallici et al., 2025): Q-learning on many envs, with no replay buffer or target network.

The model's logits are read as Q-values. Layer norm, not a target network, keeps them stable.
"""

from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from ray.tune.registry import register_trainable
from torch import Tensor
from torch.nn import functional

from algorithms.optimizers import OptimizerMixin, OptimizerSettings
from procgen_kit.experiment.settings import Fraction, Schedule
from procgen_kit.learning.advantages import advantages
from procgen_kit.learning.network import Columns, averaged
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.batched import BatchedAlgorithm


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


class PQNPolicy(OptimizerMixin):
    settings: PQNSettings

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

    def learn_on_batch(self, samples: Any) -> dict[str, Any]:
        s, batch = self.settings, self.network.load(samples)
        # Peng's Q(λ) return is the λ-return of V = max Q, which is V plus its GAE.
        discounts = s.gamma * ~self.by_time(batch["terminateds"])
        last_values = self.by_time(batch["values_bootstrapped"])[-1:]
        values = torch.cat([self.by_time(batch["vf_preds"]), last_values])
        errors = advantages(self.by_time(batch["rewards"]), values, discounts, s.lambda_)
        batch["targets"] = batch["vf_preds"] + errors.flatten()

        lr, history = scheduled(s.lr, s.lr_schedule, self.now), []
        for minibatch in self.network.minibatches(batch, s.minibatch_size, s.num_epochs):
            stats = self.network.backward(self.losses, minibatch)
            history.append(stats | {"grad_gnorm": self.descend(self.optimizers, lr)})
        return {"learner_stats": averaged(history) | {"cur_lr": lr, "epsilon": self.epsilon()}}

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        q_values, _ = self.network(steps)
        chosen = q_values.gather(1, steps["actions"][:, None])[:, 0]
        return {"total_loss": 0.5 * (chosen - steps["targets"]).square(), "mean_q": chosen}


class PQN(BatchedAlgorithm):
    Settings = PQNSettings
    Policy = PQNPolicy


register_trainable("PQN", PQN)
