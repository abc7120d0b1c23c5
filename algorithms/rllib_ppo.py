"""RLlib's own PPO, on the kit's games and within its limits. Slower than `BatchedPPO`."""

import math
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from ray.rllib.algorithms import ppo
from ray.tune.registry import register_trainable

from procgen_kit.experiment.listed import RewardTransforms
from procgen_kit.experiment.settings import AlgorithmSettings, Fraction, Schedule
from procgen_kit.rllib.ppo import StockPPOPolicy
from procgen_kit.rllib.stock import StockAlgorithm


class StockPPOSettings(AlgorithmSettings):
    """The update's defaults are RLlib's. experiments/rllib-ppo.yaml has ones that suit Procgen."""

    lr: NonNegativeFloat = 5e-5
    num_epochs: PositiveInt = 30
    minibatch_size: PositiveInt = 128
    gamma: Fraction = 0.99
    lambda_: Fraction = Field(1.0, alias="lambda")
    clip_param: PositiveFloat = 0.3
    vf_clip_param: PositiveFloat | None = 10.0  # How far a value may move, as in BatchedPPO.
    vf_loss_coeff: NonNegativeFloat = 1.0  # The weight of the squared error, which is not halved.
    entropy_coeff: NonNegativeFloat = 0.0
    entropy_coeff_schedule: Schedule | None = None
    kl_coeff: NonNegativeFloat = 0.2  # At the start: RLlib adapts it to hold the KL near kl_target.
    kl_target: PositiveFloat = 0.01
    grad_clip: PositiveFloat | None = None
    adam_epsilon: PositiveFloat = 1e-8
    precision: Literal["fp32"] = "fp32"  # RLlib runs the network, in fp32 and unsplit.
    micro_batch_size: None = None
    num_env_runners: Literal[0] = 0  # RLlib samples too, and from one batch of games.
    overlap_sampling: Literal[False] = False
    reward_transforms: RewardTransforms = Field((), max_length=0)


class PPO(StockAlgorithm, ppo.PPO):
    Settings = StockPPOSettings

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type[StockPPOPolicy]:
        return StockPPOPolicy

    def configure(self, config: Any) -> Any:
        config, s = super().configure(config), self.settings
        return config.training(
            num_epochs=s.num_epochs,
            minibatch_size=min(s.minibatch_size, config.train_batch_size),
            gamma=s.gamma,
            lambda_=s.lambda_,
            clip_param=s.clip_param,
            vf_clip_param=math.inf,  # The policy does the clipping.
            vf_loss_coeff=s.vf_loss_coeff,
            kl_coeff=s.kl_coeff,
            kl_target=s.kl_target,
        )


register_trainable("PPO", PPO)
