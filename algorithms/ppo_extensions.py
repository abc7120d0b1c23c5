"""Optional additions to PPO: augmentation, DrAC, inverse dynamics and outcome prediction.

PPO calls `add_targets` once for each batch, and `forward` in place of the network.
"""

from contextlib import ExitStack
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor

from algorithms.inverse_dynamics import InverseDynamics
from algorithms.outcome_prediction import OutcomePrediction
from procgen_kit.experiment.listed import Augmentations
from procgen_kit.experiment.settings import AlgorithmSettings, AnyCase
from procgen_kit.learning.losses import kl_divergence
from procgen_kit.learning.network import Columns
from procgen_kit.rllib.policy import BatchedPolicy


class ExtensionSettings(AlgorithmSettings):
    """Each extra loss term NAME_loss is multiplied by the key NAME_coeff."""

    FIXED_ON_RESUME: ClassVar[tuple[str, ...]] = (
        "inverse_dynamics_coeff",
        "outcome_prediction_coeff",
    )

    augmentations: Augmentations = ()  # Applied when learning, never when choosing actions.
    augmentation_mode: Annotated[Literal["plain", "drac"], AnyCase] = "plain"
    drac_coeff: NonNegativeFloat = 0.1
    inverse_dynamics_coeff: NonNegativeFloat = 0.0
    outcome_prediction_coeff: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check_drac_has_augmentations(self) -> Self:
        if self.augmentation_mode == "drac" and not self.augmentations:
            raise ValueError("augmentation_mode is drac, so list at least one augmentation.")
        return self

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.augmentation_mode != "drac":
            unused["drac_coeff"] = "augmentation_mode is not drac"
        if self.model.custom_model_config.get("previous_action"):
            why = "previous_action gives the model the answer, so that loss teaches nothing"
            unused["inverse_dynamics_coeff"] = why
        return unused


class Extensions:
    def __init__(self, policy: BatchedPolicy) -> None:
        """Create this before the optimisers, because it may add layers to the model."""
        self.policy, s, num_actions = policy, policy.settings, int(policy.action_space.n)
        self.augment = policy.augmenter(s.augmentations)
        self.inverse_dynamics = self.outcome_prediction = None
        if s.inverse_dynamics_coeff:
            self.inverse_dynamics = InverseDynamics(policy.model, num_actions)
        if s.outcome_prediction_coeff:
            self.outcome_prediction = OutcomePrediction(policy.model, num_actions)

    def add_targets(self, batch: Columns) -> None:
        """Add the columns that the extra losses need to a whole batch."""
        if self.outcome_prediction:
            rewards, ends = (self.policy.by_time(batch[key]) for key in ("rewards", "terminateds"))
            batch["outcome_targets"] = self.outcome_prediction.targets(rewards, ends)

    def forward(self, steps: Columns) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the logits and values for PPO's loss, and the extra loss terms."""
        network, device = self.policy.network, self.policy.device
        drac = self.policy.settings.augmentation_mode == "drac"
        augmented = steps | {"obs": self.augment(steps["obs"])}
        tasks = [each for each in (self.inverse_dynamics, self.outcome_prediction) if each]
        # Fork the RNG so that DrAC's two forward passes use the same dropout mask.
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus, drac), ExitStack() as stack:
            for task in tasks:
                stack.enter_context(task.watching())
            logits, values = network(steps if drac else augmented)
        terms = {f"{task.name}_loss": task.loss(steps) for task in tasks}
        if drac:  # Raileanu et al. (2021): how much augmentation changes the policy and the value.
            augmented_logits, augmented_values = network(augmented)
            kl = kl_divergence(logits.detach(), augmented_logits)
            terms["drac_loss"] = kl + (augmented_values - values.detach()).square()
        return logits, values, terms

    def add_losses(self, total: Tensor, terms: dict[str, Tensor]) -> Tensor:
        """Return `total` plus each of the extra loss `terms` times its coefficient."""
        for name, term in terms.items():
            total = total + getattr(self.policy.settings, name.replace("_loss", "_coeff")) * term
        return total
