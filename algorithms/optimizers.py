"""The choice of optimiser: Adam for everything, or Muon or SOAP for the trunk's matrices."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from algorithms.heads import trunk_matrices
from algorithms.muon import Muon
from algorithms.soap import Soap
from procgen_kit.experiment.settings import AlgorithmSettings, AnyCase, EpsilonStyle, Fraction
from procgen_kit.learning.adam import Adam
from procgen_kit.learning.network import clip_gradients
from procgen_kit.rllib.policy import BatchedPolicy, set_learning_rate

Optimizers = list[torch.optim.Optimizer]


class OptimizerSettings(AlgorithmSettings):
    FIXED_ON_RESUME: ClassVar[tuple[str, ...]] = ("optimizer",)

    grad_clip: PositiveFloat | None = 0.5  # The maximum global norm of the gradients.
    optimizer: Annotated[Literal["adam", "muon", "soap"], AnyCase] = "adam"  # For the trunk.
    adam_epsilon: PositiveFloat = 1e-5
    adam_epsilon_style: EpsilonStyle = "tensorflow"
    muon_lr_scale: PositiveFloat = 2.0  # Muon's learning rate, as a multiple of lr.
    muon_momentum: Fraction = 0.9
    soap_lr_scale: PositiveFloat = 2.0  # SOAP's learning rate, as a multiple of lr.
    soap_momentum: float = Field(default=0.9, ge=0, lt=1)
    soap_weight_decay: NonNegativeFloat = 0.0  # Decoupled from the gradient, as in AdamW.

    def unused_keys(self) -> dict[str, str]:
        prefixes = tuple(f"{name}_" for name in ("muon", "soap") if name != self.optimizer)
        keys = [key for key in OptimizerSettings.key_names() if key.startswith(prefixes)]
        return super().unused_keys() | dict.fromkeys(keys, f"optimizer is {self.optimizer}")


class OptimizerMixin(BatchedPolicy):
    settings: OptimizerSettings

    def optimizer(self) -> Optimizers:
        """RLlib calls this once, at set-up. Checkpoints hold the state of what it returns."""
        self.optimizers = self.new_optimizers()
        return self.optimizers

    def new_optimizers(self) -> Optimizers:
        s = self.settings
        if s.optimizer == "adam":
            return [Adam(self.model.parameters(), s.adam_epsilon, s.adam_epsilon_style)]
        matrices = trunk_matrices(self.model, self.action_space.n)
        rest = [w for w in self.model.parameters() if not any(w is each for each in matrices)]
        adam = Adam(rest, s.adam_epsilon, s.adam_epsilon_style)
        if s.optimizer == "soap":
            return [adam, Soap(matrices, s.soap_lr_scale, s.soap_momentum, s.soap_weight_decay)]
        return [adam, Muon(matrices, s.muon_lr_scale, s.muon_momentum)]

    def descend(self, optimizers: Optimizers, lr: float) -> Tensor:
        """Clip the gradients and take one optimiser step. Return the norm before clipping."""
        norm = clip_gradients(self.model, self.settings.grad_clip)
        for optimizer in optimizers:
            set_learning_rate(optimizer, lr)
            optimizer.step()
        return norm
