"""PPO (Schulman et al., 2017). The default hyperparameters are those of openai/train-procgen.

To make your own algorithm, copy this file and change the name registered on the last line.
"""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, StrictBool
from ray.tune.registry import register_trainable
from torch import Tensor

from algorithms.optimizers import OptimizerMixin, OptimizerSettings
from algorithms.ppo_extensions import ExtensionMixin, ExtensionSettings
from procgen_kit.experiment.settings import Fraction, Schedule
from procgen_kit.learning import losses
from procgen_kit.learning.advantages import advantages, explained_variance, standardized
from procgen_kit.learning.network import Columns, averaged
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.batched import BatchedAlgorithm


class PPOSettings(OptimizerSettings, ExtensionSettings):
    num_epochs: PositiveInt = 3  # The number of passes over each batch.
    minibatch_size: PositiveInt = 2048  # The number of env steps in each gradient update.
    shuffle_batch_per_epoch: bool = True  # If false, every epoch reuses the same minibatches.
    gamma: Fraction = 0.999  # The discount factor.
    lambda_: Fraction = Field(0.95, alias="lambda")  # GAE's λ: 0 is TD(0), 1 is Monte Carlo.
    standardize_advantages: bool = True  # Normalise the advantages within each minibatch.
    clip_param: PositiveFloat = 0.2  # How far an action's probability ratio may move from 1.
    vf_clip_param: PositiveFloat | None = 0.2  # How far a value may move from its old prediction.
    vf_loss_coeff: NonNegativeFloat = 0.5  # The coefficient of the value loss, 0.5 × error².
    entropy_coeff: NonNegativeFloat = 0.01  # The coefficient of the entropy bonus.
    entropy_coeff_schedule: Schedule | None = None
    kl_coeff: NonNegativeFloat = 0.0  # The fixed coefficient of the KL(old ‖ new policy) penalty.
    normalize_rewards: bool = True  # Divide rewards by the running std of the discounted return.
    clip_rewards: PositiveFloat | StrictBool | None = 10.0  # Applied after normalize_rewards.


class PPOPolicy(ExtensionMixin, OptimizerMixin):
    settings: PPOSettings

    def learn_on_batch(self, samples: Any) -> dict[str, Any]:
        return {"learner_stats": self.improve(self.with_advantages(samples))}

    def with_advantages(self, samples: Any) -> Columns:
        """Load `samples` onto the device, and add GAE advantages and value targets."""
        s, batch = self.settings, self.network.load(samples)
        # Time-outs count as terminal. The batch's last step bootstraps from the value function.
        discounts = s.gamma * ~self.by_time(batch["terminateds"])
        last_values = self.by_time(batch["values_bootstrapped"])[-1:]
        values = torch.cat([self.by_time(batch["vf_preds"]), last_values])
        rewards = self.by_time(batch["rewards"])
        batch["advantages"] = advantages(rewards, values, discounts, s.lambda_).flatten()
        batch["value_targets"] = batch["advantages"] + batch["vf_preds"]
        self.add_targets(batch)  # For the auxiliary losses, which are off by default.
        return batch

    def improve(self, batch: Columns) -> dict[str, Any]:
        """Run PPO's epochs of minibatch updates on `batch`, and return the statistics to log."""
        s, history = self.settings, []
        lr = scheduled(s.lr, s.lr_schedule, self.now)
        self.entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        for minibatch in self.minibatches(batch):
            stats = self.network.backward(self.losses, minibatch)
            history.append(stats | {"grad_gnorm": self.descend(self.optimizers, lr)})
        return averaged(history) | {
            "vf_explained_var": explained_variance(batch["vf_preds"], batch["value_targets"]),
            "cur_lr": self.optimizers[0].param_groups[0]["lr"],
            "entropy_coeff": self.entropy_coeff,
        }

    def minibatches(self, batch: Columns) -> Iterator[Columns]:
        s, reshuffle = self.settings, self.settings.shuffle_batch_per_epoch
        for minibatch in self.network.minibatches(batch, s.minibatch_size, s.num_epochs, reshuffle):
            if s.standardize_advantages:
                minibatch["advantages"] = standardized(minibatch["advantages"])
            yield minibatch

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        """Return the per-step loss terms. `total_loss` is minimised, and every term is logged."""
        s, old_logits, actions = self.settings, steps["action_dist_inputs"], steps["actions"]
        logits, values, extra_terms = self.extended_forward(steps)  # Calls self.network(steps).
        old_log_probabilities = losses.log_probability(old_logits, actions)
        ratios = (losses.log_probability(logits, actions) - old_log_probabilities).exp()
        policy_loss = losses.clipped_policy_loss(ratios, steps["advantages"], s.clip_param)
        old_values, targets = steps["vf_preds"], steps["value_targets"]
        vf_loss = 0.5 * losses.clipped_squared_error(values, old_values, targets, s.vf_clip_param)
        entropy, kl = losses.entropy(logits), losses.kl_divergence(old_logits, logits)
        total = policy_loss + s.vf_loss_coeff * vf_loss - self.entropy_coeff * entropy
        return extra_terms | {
            "total_loss": self.add_extra_losses(total + s.kl_coeff * kl, extra_terms),
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": (ratios - 1).abs() > s.clip_param,
        }


class BatchedPPO(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = PPOPolicy

    @classmethod
    def notes(cls, experiment: Any, registry: Any) -> list[str]:
        return [*super().notes(experiment, registry), *experiment.config.extension_notes()]


register_trainable("BatchedPPO", BatchedPPO)
