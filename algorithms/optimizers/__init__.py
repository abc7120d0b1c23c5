"""A policy's optimiser: Adam for everything, or Muon or SOAP for the trunk's matrices."""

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
    """Updates all of a model's weights. Create it after adding any layers to the model."""

    def __init__(self, model: nn.Module, num_actions: int, settings: OptimizerSettings) -> None:
        s = settings
        self.model = model
        self.max_norm = s.grad_clip
        matrices = [] if s.optimizer == "adam" else trunk_matrices(model, num_actions)
        rest = [w for w in model.parameters() if not any(w is each for each in matrices)]
        self.parts: list[torch.optim.Optimizer] = [Adam(rest, s.adam_epsilon, s.adam_epsilon_style)]
        """The torch optimisers. Return them from the policy's `optimizer()`."""
        if s.optimizer == "soap":
            self.parts.append(Soap(matrices, s.soap_lr_scale, s.soap_momentum, s.soap_weight_decay))
        elif s.optimizer == "muon":
            self.parts.append(Muon(matrices, s.muon_lr_scale, s.muon_momentum))

    def step(self, lr: float) -> Tensor:
        """Clip the gradients and apply them. Return their norm before clipping."""
        norm = clip_gradients(self.model, self.max_norm)
        for optimizer in self.parts:
            set_learning_rate(optimizer, lr)
            optimizer.step()
        return norm
