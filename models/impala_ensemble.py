"""An ensemble of IMPALA networks, trained as one model that averages their logits and values."""

from typing import Any

import torch
from gymnasium import Space
from pydantic import Field, field_validator
from ray.rllib.models import ModelCatalog
from torch import Tensor, nn

from models.impala_cnn_torch import Impala, ImpalaOptions
from procgen_kit.experiment.options import Options, takes
from procgen_kit.rllib.policy import ActorCritic


class EnsembleOptions(Options):
    members: tuple[ImpalaOptions, ...] = Field((ImpalaOptions(),) * 2, min_length=1)

    @field_validator("members")
    @classmethod
    def _check_no_lstm(cls, members: tuple[ImpalaOptions, ...]) -> tuple[ImpalaOptions, ...]:
        if any(member.lstm_size for member in members):
            raise ValueError("an ensemble member cannot be recurrent. Remove its lstm_size.")
        return members


class Members(nn.ModuleList):
    def forward(self, observations: Any, prev_actions: Tensor) -> tuple[Tensor, Tensor]:
        logits, values = zip(*(member(observations, prev_actions) for member in self), strict=True)
        return torch.stack(logits).mean(0), torch.stack(values).mean(0)


@takes(EnsembleOptions)
class ImpalaEnsemble(ActorCritic):
    def build(self, observation_space: Space[Any], num_actions: int, **options: Any) -> nn.Module:
        members = EnsembleOptions(**options).members
        return Members(Impala(observation_space, num_actions, each) for each in members)


ModelCatalog.register_custom_model("impala_ensemble", ImpalaEnsemble)
