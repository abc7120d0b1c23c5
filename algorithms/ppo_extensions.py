"""Optional additions to PPO: augmentation, DrAC, inverse dynamics and outcome prediction.

PPO calls `add_targets` once for each batch, and `extended_forward` in place of the network.
"""

from collections.abc import Iterator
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
        return unused

    def extension_notes(self) -> Iterator[str]:
        if self.inverse_dynamics_coeff and self.model.custom_model_config.get("previous_action"):
            yield (
                "previous_action gives the model the answer to the inverse-dynamics task, so that "
                "loss teaches nothing. Remove previous_action or inverse_dynamics_coeff."
            )


class ExtensionMixin(BatchedPolicy):
    """List this before the base that creates the optimisers, since it may add layers to train."""

    settings: ExtensionSettings
    inverse_dynamics: InverseDynamics | None = None
    outcome_prediction: OutcomePrediction | None = None

    def optimizer(self) -> list[torch.optim.Optimizer]:
        s, num_actions = self.settings, int(self.action_space.n)
        self.augment = self.augmenter(s.augmentations)
        if s.inverse_dynamics_coeff:
            self.inverse_dynamics = InverseDynamics(self.model, num_actions)
        if s.outcome_prediction_coeff:
            self.outcome_prediction = OutcomePrediction(self.model, num_actions)
        return super().optimizer()

    def add_targets(self, batch: Columns) -> None:
        """Add the columns that the extra losses need to a whole batch."""
        if self.outcome_prediction:
            rewards, ends = (self.by_time(batch[key]) for key in ("rewards", "terminateds"))
            batch["outcome_targets"] = self.outcome_prediction.targets(rewards, ends)

    def extended_forward(self, steps: Columns) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the logits and values for PPO's loss, and the extra loss terms."""
        drac = self.settings.augmentation_mode == "drac"
        augmented = steps | {"obs": self.augment(steps["obs"])}
        tasks = [each for each in (self.inverse_dynamics, self.outcome_prediction) if each]
        # Fork the RNG so that DrAC's two forward passes use the same dropout mask.
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus, drac), ExitStack() as stack:
            for task in tasks:
                stack.enter_context(task.watching())
            logits, values = self.network(steps if drac else augmented)
        terms = {f"{task.name}_loss": task.loss(steps) for task in tasks}
        if drac:
            terms["drac_loss"] = self.inconsistency(augmented, logits.detach(), values.detach())
        return logits, values, terms

    def inconsistency(self, augmented: Columns, logits: Tensor, values: Tensor) -> Tensor:
        """DrAC's loss (Raileanu et al., 2021): how much augmentation changes the outputs."""
        augmented_logits, augmented_values = self.network(augmented)
        return kl_divergence(logits, augmented_logits) + (augmented_values - values).square()

    def add_extra_losses(self, total: Tensor, terms: dict[str, Tensor]) -> Tensor:
        """Return `total` plus each term NAME_loss, multiplied by the setting NAME_coeff."""
        for name, term in terms.items():
            total = total + getattr(self.settings, name.replace("_loss", "_coeff")) * term
        return total
