"""PPO (Schulman et al., 2017). Its default settings are the recipe of openai/train-procgen.

To make your own algorithm, copy this file and change the name in its last line.
docs/performance.md has its measured learning curve and speed.
"""

from contextlib import nullcontext
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    model_validator,
)
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import register_trainable
from torch import Tensor

from algorithms.heads import trunk_matrices
from algorithms.inverse_dynamics import InverseDynamics
from algorithms.muon import Muon
from procgen_kit.experiment.listed import Augmentations
from procgen_kit.experiment.settings import (
    AlgorithmSettings,
    AnyCase,
    EpsilonStyle,
    Fraction,
    Schedule,
)
from procgen_kit.learning import losses
from procgen_kit.learning.adam import Adam
from procgen_kit.learning.advantages import advantages, explained_variance, standardized
from procgen_kit.learning.network import Columns, averaged, clip_gradients
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy, set_learning_rate


class PPOSettings(AlgorithmSettings):
    FIXED_ON_RESUME = ("optimizer", "inverse_dynamics_coeff")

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
    optimizer: Annotated[Literal["adam", "muon"], AnyCase] = "adam"  # For the trunk's matrices.
    adam_epsilon: PositiveFloat = 1e-5
    adam_epsilon_style: EpsilonStyle = "tensorflow"
    muon_lr_scale: PositiveFloat = 2.0  # Muon's rate, as a multiple of lr.
    muon_momentum: Fraction = 0.9
    augmentations: Augmentations = ()  # Applied in learning, and never in acting.
    augmentation_mode: Annotated[Literal["plain", "drac"], AnyCase] = "plain"
    drac_coeff: NonNegativeFloat = 0.1  # The weight of DrAC's consistency loss.
    inverse_dynamics_coeff: NonNegativeFloat = 0.0  # The weight of telling the previous action.
    normalize_rewards: bool = True  # Divide by the deviation of the discounted return,
    clip_rewards: PositiveFloat | StrictBool | None = 10.0  # and then clip.

    @model_validator(mode="after")
    def _drac_has_work(self) -> Self:
        if self.augmentation_mode == "drac" and not self.augmentations:
            raise ValueError(
                "augmentation_mode is drac, but no augmentations are listed. Add some."
            )
        return self


class PPOPolicy(BatchedPolicy):
    settings: PPOSettings

    def optimizer(self) -> list[torch.optim.Optimizer]:
        self.augment = self.augmenter(self.settings.augmentations)
        self.inverse_dynamics = None
        if self.settings.inverse_dynamics_coeff:
            self.inverse_dynamics = InverseDynamics(self.model, int(self.action_space.n))
        self.optimizers = self.new_optimizers()
        return self.optimizers

    def new_optimizers(self) -> list[torch.optim.Optimizer]:
        s = self.settings
        if s.optimizer == "adam":
            return [Adam(self.model.parameters(), s.adam_epsilon, s.adam_epsilon_style)]
        matrices = trunk_matrices(self.model, self.action_space.n)
        rest = [w for w in self.model.parameters() if not any(w is each for each in matrices)]
        adam = Adam(rest, s.adam_epsilon, s.adam_epsilon_style)
        return [adam, Muon(matrices, s.muon_lr_scale, s.muon_momentum)]

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        return {"learner_stats": self.improve(self.with_advantages(samples))}

    def with_advantages(self, samples: SampleBatch) -> Columns:
        s, batch = self.settings, self.network.load(samples)
        # Every end is terminal, time-outs too. The batch's last step bootstraps from the critic.
        discounts = s.gamma * ~self.by_time(batch["terminateds"])
        last_values = self.by_time(batch["values_bootstrapped"])[-1:]
        values = torch.cat([self.by_time(batch["vf_preds"]), last_values])
        rewards = self.by_time(batch["rewards"])
        batch["advantages"] = advantages(rewards, values, discounts, s.lambda_).flatten()
        batch["value_targets"] = batch["advantages"] + batch["vf_preds"]
        return batch

    def improve(self, batch: Columns) -> dict[str, Any]:
        s = self.settings
        lr = scheduled(s.lr, s.lr_schedule, self.now)
        self.entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        history = []
        for minibatch in self.network.minibatches(
            batch, s.minibatch_size, s.num_epochs, s.shuffle_batch_per_epoch
        ):
            if s.standardize_advantages:
                minibatch["advantages"] = standardized(minibatch["advantages"])
            stats = self.network.backward(self.losses, minibatch)
            history.append(stats | {"grad_gnorm": self.descend(self.optimizers, lr)})

        return averaged(history) | {
            "vf_explained_var": explained_variance(batch["vf_preds"], batch["value_targets"]),
            "cur_lr": self.optimizers[0].param_groups[0]["lr"],
            "entropy_coeff": self.entropy_coeff,
        }

    def descend(self, optimizers: list[torch.optim.Optimizer], lr: float) -> Tensor:
        """One step down the gradients. Returns their norm before clipping."""
        norm = clip_gradients(self.model, self.settings.grad_clip)
        for optimizer in optimizers:
            set_learning_rate(optimizer, lr)
            optimizer.step()
        return norm

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        """One value a step for each name. `total_loss` is minimised, and all are logged."""
        s = self.settings
        drac = s.augmentation_mode == "drac"
        augmented = steps | {"obs": self.augment(steps["obs"])}
        # DrAC's second pass draws the same dropout, or the two would differ by that alone.
        with (
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else [], drac),
            self.inverse_dynamics.watching() if self.inverse_dynamics else nullcontext(),
        ):
            logits, values = self.network(steps if drac else augmented)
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
        terms = {
            "total_loss": total + s.kl_coeff * kl,
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": (ratios - 1).abs() > s.clip_param,
        }
        if self.inverse_dynamics:
            terms["inverse_dynamics_loss"] = errors = self.inverse_dynamics.loss(steps)
            terms["total_loss"] = terms["total_loss"] + s.inverse_dynamics_coeff * errors
        if drac:
            terms["drac_loss"] = self.inconsistency(augmented, logits.detach(), values.detach())
            terms["total_loss"] = terms["total_loss"] + s.drac_coeff * terms["drac_loss"]
        return terms

    def inconsistency(self, augmented: Columns, logits: Tensor, values: Tensor) -> Tensor:
        """How far augmentation moves the policy and the value: DrAC (Raileanu et al., 2021)."""
        moved_logits, moved_values = self.network(augmented)
        return losses.kl_divergence(logits, moved_logits) + (moved_values - values).square()


class BatchedPPO(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = PPOPolicy

    @classmethod
    def notes(cls, experiment: Any, catalogue: Any) -> list[str]:
        s, notes = experiment.config, super().notes(experiment, catalogue)
        if s.inverse_dynamics_coeff and s.model.custom_model_config.get("previous_action"):
            notes.append(
                "previous_action gives the model the very answer that inverse_dynamics_coeff asks "
                "it for, so that task teaches nothing. Remove one."
            )
        return notes


register_trainable("BatchedPPO", BatchedPPO)
