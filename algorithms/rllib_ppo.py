"""RLlib's PPO, in PyTorch or TensorFlow. It is slower than `BatchedPPO`."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from ray.tune.registry import register_trainable

from procgen_kit.experiment.settings import Fraction, Schedule
from procgen_kit.rllib.stock.algorithm import StockSettings
from procgen_kit.rllib.stock.ppo import StockPPO


class StockPPOSettings(StockSettings):
    """These defaults are RLlib's. experiments/rllib-ppo.yaml has values that suit Procgen."""

    lr: NonNegativeFloat = 5e-5
    num_epochs: PositiveInt = 30
    minibatch_size: PositiveInt = 128
    lambda_: Fraction = Field(1.0, alias="lambda")
    clip_param: PositiveFloat = 0.3
    vf_clip_param: PositiveFloat | None = 10.0  # Clips the change in value, as BatchedPPO does.
    vf_loss_coeff: NonNegativeFloat = 1.0  # Multiplies the squared error, which is not halved.
    entropy_coeff: NonNegativeFloat = 0.0
    entropy_coeff_schedule: Schedule | None = None
    kl_coeff: NonNegativeFloat = 0.2  # The initial value: RLlib adapts it to track kl_target.
    kl_target: PositiveFloat = 0.01
    grad_clip: PositiveFloat | None = None

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if not self.kl_coeff:
            unused["kl_target"] = "kl_coeff is 0"
        return unused


class PPO(StockPPO):
    Settings = StockPPOSettings


register_trainable("PPO", PPO)
