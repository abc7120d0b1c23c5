"""RLlib's IMPALA (Espeholt et al., 2018), and APPO, which adds PPO's clipped loss to IMPALA."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from ray.tune.registry import register_trainable

from procgen_kit.experiment.settings import Schedule
from procgen_kit.rllib.stock.algorithm import StockSettings
from procgen_kit.rllib.stock.vtrace import StockAPPO, StockIMPALA


class IMPALASettings(StockSettings):
    rollout_fragment_length: PositiveInt = 50
    minibatch_size: PositiveInt = 500  # Rounded down to a multiple of rollout_fragment_length.
    num_epochs: PositiveInt = 1
    vf_loss_coeff: NonNegativeFloat = 0.5
    entropy_coeff: NonNegativeFloat = 0.01
    entropy_coeff_schedule: Schedule | None = None
    vtrace_clip_rho_threshold: PositiveFloat = 1.0  # Caps importance weights in value targets.
    vtrace_clip_pg_rho_threshold: PositiveFloat = 1.0  # The same cap, for the policy gradient.


class APPOSettings(IMPALASettings):
    clip_param: PositiveFloat = 0.4
    use_kl_loss: bool = False
    kl_coeff: NonNegativeFloat = 1.0
    kl_target: PositiveFloat = 0.01

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if not self.use_kl_loss:
            unused |= dict.fromkeys(["kl_coeff", "kl_target"], "use_kl_loss is false")
        return unused


class IMPALA(StockIMPALA):
    Settings = IMPALASettings


class APPO(StockAPPO):
    Settings = APPOSettings


register_trainable("IMPALA", IMPALA)
register_trainable("APPO", APPO)
