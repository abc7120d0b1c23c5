"""RLlib's DQN with Rainbow's options, and a substitute for Ape-X: DQN with env runners."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from ray.tune.registry import register_trainable

from procgen_kit.experiment.settings import Fraction, Schedule
from procgen_kit.rllib.stock.algorithm import StockSettings
from procgen_kit.rllib.stock.dqn import StockDQN


class DQNSettings(StockSettings):
    PERIODS = ("learning_starts", "fragments_per_batch")
    FIXED_ON_RESUME = ("hiddens", "dueling", "noisy", "num_atoms", "v_min", "v_max")

    rollout_fragment_length: PositiveInt = 4
    fragments_per_batch: PositiveInt = 16  # Rounds of sampling and learning per metrics row.
    minibatch_size: PositiveInt = 32
    training_intensity: PositiveFloat = 8.0  # The number of steps replayed per step sampled.
    learning_starts: NonNegativeInt = 1000
    target_network_update_freq: PositiveInt = 500  # Measured in sampled env steps.
    schedule_by: Literal["steps"] = "steps"

    initial_epsilon: Fraction = 1.0
    final_epsilon: Fraction = 0.02  # Also the epsilon used in rollouts.
    epsilon_timesteps: PositiveInt = 10_000
    epsilon_per_env: bool = False  # Train each env with a fixed epsilon, from 0.4 to 0.0007.

    replay_capacity: PositiveInt = 50_000
    compress_observations: bool = False
    prioritized_replay: bool = True
    prioritized_replay_alpha: PositiveFloat = 0.6
    prioritized_replay_beta: Fraction = 0.4
    prioritized_replay_beta_schedule: Schedule | None = None
    prioritized_replay_eps: PositiveFloat = 1e-6

    hiddens: tuple[PositiveInt, ...] = (256,)  # If empty, the model outputs the Q-values itself.
    double_q: bool = True
    dueling: bool = True
    n_step: PositiveInt = 1
    noisy: bool = False
    sigma0: PositiveFloat = 0.5
    num_atoms: PositiveInt = 1  # Above 1, DQN is distributional (C51) over v_min to v_max.
    v_min: float = -10.0
    v_max: float = 10.0

    @model_validator(mode="before")
    @classmethod
    def _rename_train_batch_size(cls, given: Any) -> Any:
        """Read `train_batch_size` as `minibatch_size`, which is what it means in RLlib's DQN."""
        renamed = {}
        for key, value in given.items() if isinstance(given, dict) else ():
            if str(key).lower() != "train_batch_size":
                renamed[key] = value
            elif value is not None:
                renamed.setdefault("minibatch_size", value)
        return renamed or given

    @model_validator(mode="after")
    def _check_q_head(self) -> Self:
        if not self.hiddens and (self.dueling or self.noisy or self.num_atoms > 1):
            raise ValueError("with no hiddens, set dueling and noisy to false, and num_atoms to 1.")
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min is {self.v_min:g}, and must be below v_max, {self.v_max:g}.")
        return self

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if not self.noisy:
            unused["sigma0"] = "noisy is false"
        if self.num_atoms == 1:
            unused |= dict.fromkeys(["v_min", "v_max"], "num_atoms is 1")
        if self.epsilon_per_env:
            keys = ["initial_epsilon", "epsilon_timesteps"]
            unused |= dict.fromkeys(keys, "epsilon_per_env is true")
        if not self.prioritized_replay:
            keys = [key for key in self.key_names() if key.startswith("prioritized_replay_")]
            unused |= dict.fromkeys(keys, "prioritized_replay is false")
        return unused


class APEXSettings(DQNSettings):
    num_env_runners: NonNegativeInt = 2
    num_envs_per_env_runner: PositiveInt = 32
    rollout_fragment_length: PositiveInt = 50
    fragments_per_batch: PositiveInt = 4
    minibatch_size: PositiveInt = 512
    training_intensity: PositiveFloat = 1.0
    learning_starts: NonNegativeInt = 50_000
    target_network_update_freq: PositiveInt = 500_000
    epsilon_per_env: bool = True
    replay_capacity: PositiveInt = 400_000
    n_step: PositiveInt = 3


class DQN(StockDQN):
    Settings = DQNSettings


class APEX(StockDQN):
    Settings = APEXSettings

    @classmethod
    def notes(cls, experiment: Any, catalogue: Any) -> list[str]:
        s = experiment.config
        envs = f"{s.num_env_runners} env runners" if s.num_env_runners else "envs in the learner"
        kind = "prioritised" if s.prioritized_replay else "uniform"
        note = (
            f"RLlib no longer includes Ape-X. This run uses RLlib's DQN, with {envs} and one "
            f"{kind} replay buffer. Sampling and learning alternate, and do not run in parallel."
        )
        return [note, *super().notes(experiment, catalogue)]


register_trainable("DQN", DQN)
register_trainable("APEX", APEX)
