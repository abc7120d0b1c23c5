"""PPO (Schulman et al., 2017). The default hyperparameters are those of openai/train-procgen.

To make your own algorithm, copy this file and change the name registered on the last line, or
subclass `PPOPolicy` and override one of its methods, which docs/policies.md describes.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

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

from algorithms.auxiliary import AuxiliaryLosses
from algorithms.optimizers import ModelOptimizer, OptimizerSettings
from procgen_kit.experiment.listed import Augmentations, AuxiliaryLossList, Entry
from procgen_kit.experiment.settings import AnyCase, Fraction, FractionSchedule, Schedule
from procgen_kit.learning import losses
from procgen_kit.learning.advantages import batch_advantages, explained_variance, standardized
from procgen_kit.learning.network import Columns, averaged
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy


class PPOSettings(OptimizerSettings):
    FIXED_ON_RESUME: ClassVar[tuple[str, ...]] = (
        "auxiliary_losses",
        "inverse_dynamics_coeff",
        "outcome_prediction_coeff",
    )

    num_epochs: PositiveInt = 3  # The number of passes over each batch.
    minibatch_size: PositiveInt = 2048  # The number of env steps in each gradient update.
    shuffle_batch_per_epoch: bool = True  # If false, every epoch reuses the same minibatches.
    gamma: Fraction = 0.999  # The discount factor.
    gamma_schedule: FractionSchedule | None = None  # [time, value] points that replace gamma.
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

    auxiliary_losses: AuxiliaryLossList = ()
    inverse_dynamics_coeff: NonNegativeFloat = 0.0  # Above 0, the same as listing that loss.
    outcome_prediction_coeff: NonNegativeFloat = 0.0  # Above 0, the same as listing that loss.

    augmentations: Augmentations = ()  # Applied when learning, never when choosing actions.
    augmentation_mode: Annotated[Literal["plain", "value", "drac"], AnyCase] = "plain"
    drac_coeff: NonNegativeFloat = 0.1

    # Above 0, rollouts and tests play a moving average of the weights, with this decay per batch.
    weight_average_decay: float = Field(default=0.0, ge=0, lt=1)

    def all_auxiliary_losses(self) -> AuxiliaryLossList:
        coefficients = {
            "inverse_dynamics": self.inverse_dynamics_coeff,
            "outcome_prediction": self.outcome_prediction_coeff,
        }
        by_key = [Entry(name, {"coeff": coeff}) for name, coeff in coefficients.items() if coeff]
        return (*by_key, *self.auxiliary_losses)

    @model_validator(mode="after")
    def _check_mode_has_augmentations(self) -> Self:
        if self.augmentation_mode != "plain" and not self.augmentations:
            mode = self.augmentation_mode
            raise ValueError(f"augmentation_mode is {mode}, so list at least one augmentation.")
        return self

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.augmentation_mode != "drac":
            unused["drac_coeff"] = "augmentation_mode is not drac"
        return unused


class PPOPolicy(BatchedPolicy):
    settings: PPOSettings

    def setup(self) -> None:
        s = self.settings
        self.augment = self.augmenter(s.augmentations)
        self.auxiliary = AuxiliaryLosses(self, s.all_auxiliary_losses())
        self.model_optimizer = ModelOptimizer(self.model, self.action_space.n, s)
        if s.weight_average_decay:
            self.rollout_copy = self.copy_network()

    def optimizer(self) -> list[torch.optim.Optimizer]:
        return self.model_optimizer.parts

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        stats = self.update(self.with_advantages(samples))
        if self.rollout_copy:
            self.rollout_copy.average(self.settings.weight_average_decay)
        return {"learner_stats": stats}

    def with_advantages(self, samples: SampleBatch) -> Columns:
        """Load `samples` onto the device, and add the advantages and every loss's targets."""
        s = self.settings
        batch = self.network.load(samples)
        batch["advantages"] = batch_advantages(batch, s.num_envs, self.current_gamma(), s.lambda_)
        batch["value_targets"] = batch["advantages"] + batch["vf_preds"]
        return batch | self.auxiliary.targets(batch, hidden=self.augment.changed_columns(batch))

    def update(self, batch: Columns) -> dict[str, Any]:
        """Take one gradient step for each minibatch, and return the statistics to log."""
        s = self.settings
        lr = scheduled(s.lr, s.lr_schedule, self.now)
        history = []
        for minibatch in self.minibatches(batch):
            stats = self.network.backward(self.losses, minibatch)
            history.append(stats | {"grad_gnorm": self.model_optimizer.step(lr)})
        return averaged(history) | {
            "vf_explained_var": explained_variance(batch["vf_preds"], batch["value_targets"]),
            "cur_lr": lr,
            "entropy_coeff": self.current_entropy_coeff(),
            "gamma": self.current_gamma(),
        }

    def minibatches(self, batch: Columns) -> Iterator[Columns]:
        """Yield the minibatches of every epoch."""
        s = self.settings
        reshuffle = s.shuffle_batch_per_epoch
        for minibatch in self.network.minibatches(batch, s.minibatch_size, s.num_epochs, reshuffle):
            if s.standardize_advantages:
                minibatch["advantages"] = standardized(minibatch["advantages"])
            yield minibatch

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        """Return the per-step loss terms. `total_loss` is minimised, and every term is logged."""
        s = self.settings
        steps, logits, values, terms = self.run_network(steps)

        old_logits, actions = steps["action_dist_inputs"], steps["actions"]
        old_log_probabilities = losses.log_probability(old_logits, actions)
        ratios = (losses.log_probability(logits, actions) - old_log_probabilities).exp()
        policy_loss = losses.clipped_policy_loss(ratios, steps["advantages"], s.clip_param)
        old_values, targets = steps["vf_preds"], steps["value_targets"]
        vf_loss = 0.5 * losses.clipped_squared_error(values, old_values, targets, s.vf_clip_param)
        entropy = losses.entropy(logits)
        kl = losses.kl_divergence(old_logits, logits)

        total = policy_loss + s.vf_loss_coeff * vf_loss - self.current_entropy_coeff() * entropy
        total = self.auxiliary.add_to(total + s.kl_coeff * kl, terms)
        if "drac_loss" in terms:
            total = total + s.drac_coeff * terms["drac_loss"]
        return terms | {
            "total_loss": total,
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": (ratios - 1).abs() > s.clip_param,
        }

    def run_network(self, steps: Columns) -> tuple[Columns, Tensor, Tensor, dict[str, Tensor]]:
        """Return the steps that the logits are for, the logits, the values and any extra losses."""
        augmented = self.augment.steps(steps)
        if self.settings.augmentation_mode == "plain":
            return augmented, *self.auxiliary.forward(augmented)
        if self.settings.augmentation_mode == "value":
            logits, _ = self.network(steps)
            _, values, terms = self.auxiliary.forward(augmented)
            return steps, logits, values, terms

        # DrAC (Raileanu et al., 2021). Forking the RNG gives both passes the same dropout mask.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            logits, values, terms = self.auxiliary.forward(steps)
        other_logits, other_values = self.network(augmented)
        other_logits = self.augment.in_original_order(other_logits, augmented)
        kl = losses.kl_divergence(logits.detach(), other_logits)
        terms["drac_loss"] = kl + (other_values - values.detach()).square()
        return steps, logits, values, terms

    def current_entropy_coeff(self) -> float:
        s = self.settings
        return scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)

    def current_gamma(self) -> float:
        return scheduled(self.settings.gamma, self.settings.gamma_schedule, self.now)


class BatchedPPO(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = PPOPolicy

    @classmethod
    def notes(cls, experiment: Any, registry: Any) -> list[str]:
        s = experiment.config
        notes = super().notes(experiment, registry)
        names = [entry.name for entry in s.all_auxiliary_losses()]
        if "inverse_dynamics" in names and s.model.custom_model_config.get("previous_action"):
            notes.append(
                "previous_action gives the model the answer to the inverse-dynamics task, so that "
                "loss teaches nothing. Remove previous_action or the loss."
            )
        return notes


register_trainable("BatchedPPO", BatchedPPO)
