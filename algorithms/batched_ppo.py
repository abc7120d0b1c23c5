"""PPO (Schulman et al., 2017) by the recipe of openai/train-procgen, which is the default.

To make your own algorithm, copy this file and change the name in its last line.
docs/performance.md has its measured learning curve and speed.
"""

from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import register_trainable
from torch import Tensor

from procgen_kit.experiment.settings import AlgorithmSettings, Fraction, Schedule
from procgen_kit.learning import losses
from procgen_kit.learning.advantages import advantages, explained_variance, standardized
from procgen_kit.learning.network import Columns, averaged, clip_gradients
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy, set_learning_rate


class PPOSettings(AlgorithmSettings):
    num_epochs: PositiveInt = 3  # Passes over each batch.
    minibatch_size: PositiveInt = 2048  # Steps behind each step of the optimiser.
    shuffle_batch_per_epoch: bool = True  # If false, the first epoch's minibatches are kept.
    gamma: Fraction = 0.999  # The discount.
    lambda_: Fraction = Field(0.95, alias="lambda")  # 0 trusts the critic; 1, the rewards.
    standardize_advantages: bool = True  # Within each minibatch.
    clip_param: PositiveFloat = 0.2  # How far an action's probability ratio may move from 1.
    vf_clip_param: PositiveFloat | None = 0.2  # How far a value may move.
    vf_loss_coeff: NonNegativeFloat = 0.5  # The weight of half the value's squared error.
    entropy_coeff: NonNegativeFloat = 0.01  # The weight of the bonus for an undecided policy.
    entropy_coeff_schedule: Schedule | None = None
    kl_coeff: NonNegativeFloat = 0.0  # The weight of a fixed penalty for leaving the old policy.
    grad_clip: PositiveFloat | None = 0.5  # The largest global norm of the gradients.
    adam_epsilon: PositiveFloat = 1e-5
    normalize_rewards: bool = True  # Divide by the deviation of the discounted return,
    clip_rewards: PositiveFloat | None = 10.0  # and then clip.


class PPOPolicy(BatchedPolicy):
    settings: PPOSettings

    def optimizer(self) -> torch.optim.Optimizer:
        self.adam = torch.optim.Adam(self.model.parameters(), eps=self.settings.adam_epsilon)
        return self.adam

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        s = self.settings
        set_learning_rate(self.adam, scheduled(s.lr, s.lr_schedule, self.now))
        self.entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        batch = self.network.load(samples)

        # Every end is terminal, time-outs too. The batch's last step bootstraps from the critic.
        discounts = s.gamma * ~self.by_time(batch["terminateds"])
        last_values = self.by_time(batch["values_bootstrapped"])[-1:]
        values = torch.cat([self.by_time(batch["vf_preds"]), last_values])
        rewards = self.by_time(batch["rewards"])
        batch["advantages"] = advantages(rewards, values, discounts, s.lambda_).flatten()
        batch["value_targets"] = batch["advantages"] + batch["vf_preds"]

        history = []
        for minibatch in self.network.minibatches(
            batch, s.minibatch_size, s.num_epochs, s.shuffle_batch_per_epoch
        ):
            if s.standardize_advantages:
                minibatch["advantages"] = standardized(minibatch["advantages"])
            stats = self.network.backward(self.losses, minibatch)
            stats["grad_gnorm"] = clip_gradients(self.model, s.grad_clip)
            self.adam.step()
            history.append(stats)

        report = {
            "vf_explained_var": explained_variance(batch["vf_preds"], batch["value_targets"]),
            "cur_lr": self.adam.param_groups[0]["lr"],
            "entropy_coeff": self.entropy_coeff,
        }
        return {"learner_stats": averaged(history) | report}

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        """One value a step for each name. `total_loss` is minimised, and all are logged."""
        s = self.settings
        logits, values = self.network(steps)
        old_logits, actions = steps["action_dist_inputs"], steps["actions"]

        old_log_probabilities = losses.log_probability(old_logits, actions)
        ratios = (losses.log_probability(logits, actions) - old_log_probabilities).exp()
        policy_loss = losses.clipped_policy_loss(ratios, steps["advantages"], s.clip_param)
        vf_loss = 0.5 * losses.clipped_squared_error(
            values, steps["vf_preds"], steps["value_targets"], s.vf_clip_param
        )
        entropy = losses.entropy(logits)
        kl = losses.kl_divergence(old_logits, logits)

        total = policy_loss + s.vf_loss_coeff * vf_loss - self.entropy_coeff * entropy
        return {
            "total_loss": total + s.kl_coeff * kl,
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": (ratios - 1).abs() > s.clip_param,
        }


class BatchedPPO(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = PPOPolicy


register_trainable("BatchedPPO", BatchedPPO)
