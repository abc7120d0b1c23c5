"""PPO (Schulman et al., 2017). The default hyperparameters are those of openai/train-procgen.

To make your own algorithm, copy this file and change the name registered on the last line.
docs/performance.md has this implementation's measured learning curve and speed.
"""

from collections.abc import Iterator
from contextlib import ExitStack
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
from algorithms.outcome_prediction import OutcomePrediction
from algorithms.soap import Soap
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
    FIXED_ON_RESUME = ("optimizer", "inverse_dynamics_coeff", "outcome_prediction_coeff")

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
    grad_clip: PositiveFloat | None = 0.5  # The maximum global norm of the gradients.
    optimizer: Annotated[Literal["adam", "muon", "soap"], AnyCase] = "adam"  # For the trunk.
    adam_epsilon: PositiveFloat = 1e-5
    adam_epsilon_style: EpsilonStyle = "tensorflow"
    muon_lr_scale: PositiveFloat = 2.0  # Muon's learning rate, as a multiple of lr.
    muon_momentum: Fraction = 0.9
    soap_lr_scale: PositiveFloat = 2.0  # SOAP's learning rate, as a multiple of lr.
    soap_momentum: float = Field(default=0.9, ge=0, lt=1)
    soap_weight_decay: NonNegativeFloat = 0.0  # Decoupled from the gradient, as in AdamW.
    augmentations: Augmentations = ()  # Applied when learning, never when choosing actions.
    augmentation_mode: Annotated[Literal["plain", "drac"], AnyCase] = "plain"
    drac_coeff: NonNegativeFloat = 0.1  # The coefficient of DrAC's consistency loss.
    inverse_dynamics_coeff: NonNegativeFloat = 0.0  # Coefficient of the inverse-dynamics loss.
    outcome_prediction_coeff: NonNegativeFloat = 0.0  # Coefficient of the outcome-prediction loss.
    normalize_rewards: bool = True  # Divide rewards by the running std of the discounted return.
    clip_rewards: PositiveFloat | StrictBool | None = 10.0  # Applied after normalize_rewards.

    @model_validator(mode="after")
    def _check_drac_has_augmentations(self) -> Self:
        if self.augmentation_mode == "drac" and not self.augmentations:
            raise ValueError("augmentation_mode is drac, so list at least one augmentation.")
        return self


class PPOPolicy(BatchedPolicy):
    settings: PPOSettings

    def optimizer(self) -> list[torch.optim.Optimizer]:
        """Create the optimisers and the training-only parts. RLlib calls this once, at set-up."""
        s, num_actions = self.settings, int(self.action_space.n)
        self.augment = self.augmenter(s.augmentations)
        self.inverse_dynamics = self.outcome_prediction = None
        if s.inverse_dynamics_coeff:
            self.inverse_dynamics = InverseDynamics(self.model, num_actions)
        if s.outcome_prediction_coeff:
            self.outcome_prediction = OutcomePrediction(self.model, num_actions)
        self.optimizers = self.new_optimizers()
        return self.optimizers

    def new_optimizers(self) -> list[torch.optim.Optimizer]:
        s = self.settings
        if s.optimizer == "adam":
            return [Adam(self.model.parameters(), s.adam_epsilon, s.adam_epsilon_style)]
        matrices = trunk_matrices(self.model, self.action_space.n)
        rest = [w for w in self.model.parameters() if not any(w is each for each in matrices)]
        adam = Adam(rest, s.adam_epsilon, s.adam_epsilon_style)
        if s.optimizer == "soap":
            return [adam, Soap(matrices, s.soap_lr_scale, s.soap_momentum, s.soap_weight_decay)]
        return [adam, Muon(matrices, s.muon_lr_scale, s.muon_momentum)]

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        return {"learner_stats": self.improve(self.with_advantages(samples))}

    def with_advantages(self, samples: SampleBatch) -> Columns:
        """Load `samples` onto the device, and add GAE advantages and value targets."""
        s = self.settings
        batch = self.network.load(samples)
        # Time-outs count as terminal. The batch's last step bootstraps from the value function.
        ends = self.by_time(batch["terminateds"])
        last_values = self.by_time(batch["values_bootstrapped"])[-1:]
        values = torch.cat([self.by_time(batch["vf_preds"]), last_values])
        rewards = self.by_time(batch["rewards"])
        batch["advantages"] = advantages(rewards, values, s.gamma * ~ends, s.lambda_).flatten()
        batch["value_targets"] = batch["advantages"] + batch["vf_preds"]
        if self.outcome_prediction:
            batch["outcome_targets"] = self.outcome_prediction.targets(rewards, ends)
        return batch

    def improve(self, batch: Columns) -> dict[str, Any]:
        """Run PPO's epochs of minibatch updates on `batch`, and return the statistics to log."""
        s = self.settings
        lr = scheduled(s.lr, s.lr_schedule, self.now)
        self.entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        history = []
        for minibatch in self.minibatches(batch):
            stats = self.network.backward(self.losses, minibatch)
            history.append(stats | {"grad_gnorm": self.descend(self.optimizers, lr)})

        return averaged(history) | {
            "vf_explained_var": explained_variance(batch["vf_preds"], batch["value_targets"]),
            "cur_lr": self.optimizers[0].param_groups[0]["lr"],
            "entropy_coeff": self.entropy_coeff,
        }

    def minibatches(self, batch: Columns) -> Iterator[Columns]:
        """Yield the minibatches of all epochs, ready for `losses`."""
        s, reshuffle = self.settings, self.settings.shuffle_batch_per_epoch
        for minibatch in self.network.minibatches(batch, s.minibatch_size, s.num_epochs, reshuffle):
            if s.standardize_advantages:
                minibatch["advantages"] = standardized(minibatch["advantages"])
            yield minibatch

    def descend(self, optimizers: list[torch.optim.Optimizer], lr: float) -> Tensor:
        """Clip the gradients and take one optimiser step. Return the norm before clipping."""
        norm = clip_gradients(self.model, self.settings.grad_clip)
        for optimizer in optimizers:
            set_learning_rate(optimizer, lr)
            optimizer.step()
        return norm

    def losses(self, steps: Columns) -> dict[str, Tensor]:
        """Return the per-step loss terms. `total_loss` is minimised, and every term is logged."""
        s = self.settings
        drac = s.augmentation_mode == "drac"
        augmented = steps | {"obs": self.augment(steps["obs"])}
        auxiliary = [each for each in (self.inverse_dynamics, self.outcome_prediction) if each]
        # Fork the RNG so that DrAC's two forward passes use the same dropout mask.
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus, drac), ExitStack() as stack:
            for task in auxiliary:
                stack.enter_context(task.watching())
            logits, values = self.network(steps if drac else augmented)
        old_logits, actions = steps["action_dist_inputs"], steps["actions"]

        old_log_probabilities = losses.log_probability(old_logits, actions)
        ratios = (losses.log_probability(logits, actions) - old_log_probabilities).exp()
        policy_loss = losses.clipped_policy_loss(ratios, steps["advantages"], s.clip_param)
        old_values, targets = steps["vf_preds"], steps["value_targets"]
        vf_loss = 0.5 * losses.clipped_squared_error(values, old_values, targets, s.vf_clip_param)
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
        for task in auxiliary:
            terms[f"{task.name}_loss"] = errors = task.loss(steps)
            terms["total_loss"] = terms["total_loss"] + getattr(s, f"{task.name}_coeff") * errors
        if drac:
            terms["drac_loss"] = self.inconsistency(augmented, logits.detach(), values.detach())
            terms["total_loss"] = terms["total_loss"] + s.drac_coeff * terms["drac_loss"]
        return terms

    def inconsistency(self, augmented: Columns, logits: Tensor, values: Tensor) -> Tensor:
        """DrAC's loss (Raileanu et al., 2021): how much augmentation changes policy and value."""
        aug_logits, aug_values = self.network(augmented)
        return losses.kl_divergence(logits, aug_logits) + (aug_values - values).square()


class BatchedPPO(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = PPOPolicy

    @classmethod
    def notes(cls, experiment: Any, catalogue: Any) -> list[str]:
        """Return warnings about the experiment's settings, which are printed before training."""
        s, notes = experiment.config, super().notes(experiment, catalogue)
        if s.inverse_dynamics_coeff and s.model.custom_model_config.get("previous_action"):
            notes.append(
                "previous_action gives the model the action that the inverse-dynamics loss asks it "
                "to predict, so that loss teaches nothing. Remove one of the two settings."
            )
        for key, field in PPOSettings.model_fields.items():
            unused = key.startswith(("muon_", "soap_")) and not key.startswith(s.optimizer)
            if unused and getattr(s, key) != field.default:
                notes.append(f"{key} has no effect, because optimizer is {s.optimizer}.")
        return notes


register_trainable("BatchedPPO", BatchedPPO)
