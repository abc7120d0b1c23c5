"""A policy's optimiser: Adam for everything, or Muon or SOAP for the trunk's matrices."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from algorithms.optimizers.muon import Muon
from algorithms.optimizers.soap import Soap
from procgen_kit.experiment.settings import AlgorithmSettings, AnyCase, EpsilonStyle, Fraction
from procgen_kit.learning.adam import Adam
from procgen_kit.learning.heads import trunk_matrices
from procgen_kit.learning.network import clip_gradients
from procgen_kit.rllib.policy import set_learning_rate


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


class ModelOptimizer:
    """Updates all of a model's weights, as they are when `parts` is first read."""

    def __init__(self, model: nn.Module, num_actions: int, settings: OptimizerSettings) -> None:
        self.model, self.num_actions, self.settings = model, num_actions, settings
        self.max_norm = settings.grad_clip

    @cached_property
    def parts(self) -> list[torch.optim.Optimizer]:
        """The torch optimisers. Return them from the policy's `optimizer()`."""
        s = self.settings
        matrices = [] if s.optimizer == "adam" else trunk_matrices(self.model, self.num_actions)
        rest = [w for w in self.model.parameters() if not any(w is each for each in matrices)]
        parts: list[torch.optim.Optimizer] = [Adam(rest, s.adam_epsilon, s.adam_epsilon_style)]
        if s.optimizer == "soap":
            parts.append(Soap(matrices, s.soap_lr_scale, s.soap_momentum, s.soap_weight_decay))
        elif s.optimizer == "muon":
            parts.append(Muon(matrices, s.muon_lr_scale, s.muon_momentum))
        return parts

    def step(self, lr: float) -> Tensor:
        """Clip the gradients and apply them. Return their norm before clipping."""
        norm = clip_gradients(self.model, self.max_norm)
        for optimizer in self.parts:
            set_learning_rate(optimizer, lr)
            optimizer.step()
        return norm
