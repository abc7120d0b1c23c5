"""What all of RLlib's own algorithms share here."""

import functools
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import tree
from pydantic import PositiveFloat, PositiveInt
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from evaluator.documents.errors import InputError
from evaluator.games.interface import BudgetSpent
from procgen_kit.experiment.settings import AlgorithmSettings, EpsilonStyle, Fraction
from procgen_kit.learning.losses import log_probability
from procgen_kit.learning.network import Columns
from procgen_kit.rllib.algorithm import KitAlgorithm


class StockSettings(AlgorithmSettings):
    fragments_per_batch: PositiveInt = 1
    minibatch_size: PositiveInt
    gamma: Fraction = 0.99
    grad_clip: PositiveFloat | None = 40.0
    adam_epsilon: PositiveFloat = 1e-8
    adam_epsilon_style: EpsilonStyle = "tensorflow"
    framework: Literal["torch", "tf2"] = "torch"  # type: ignore[assignment]
    precision: Literal["fp32"] = "fp32"  # RLlib runs the update, in fp32 and unsplit.
    micro_batch_size: None = None

    @property
    def fragments(self) -> int:
        return self.fragments_per_batch


class StockAlgorithm(KitAlgorithm):
    """Put it first among a class's bases, before the algorithm of RLlib's."""

    TAKES_MEMORY: ClassVar = False

    @classmethod
    def configure(cls, config: Any) -> Any:
        s = config.settings
        memory = cls.TAKES_MEMORY and s.framework == "torch"
        config.model["custom_model"] = _adapted(config.model["custom_model"], memory)
        config.simple_optimizer = True  # The other optimiser gives no word between minibatches.
        config.reporting(min_time_s_per_iteration=None, min_sample_timesteps_per_iteration=0)
        config.env_runners(
            num_envs_per_env_runner=s.num_envs, rollout_fragment_length=s.rollout_fragment_length
        )
        return config.training(gamma=s.gamma, grad_clip=s.grad_clip, train_batch_size=s.batch_size)

    def setup(self, config: Any) -> None:
        super().setup(config)
        policy = self.get_policy()
        self.env_runner.sample, policy.on_learning = self.sample, self._learning_from

    def sample(self) -> SampleBatch:
        """RLlib's training step calls this in place of its own env runner's."""
        pieces: list[SampleBatch] = []
        try:
            while len(pieces) < self.settings.fragments:
                pieces.append(self.for_rllib(self.sample_fragment()))
        except BudgetSpent:
            if not pieces:
                raise
        batch = concat_samples(pieces) if len(pieces) > 1 else pieces[0]
        self.before_learning(batch)
        self._rows_learnt, self._rows_due = 0, len(batch) * self.config.num_epochs
        return batch

    def for_rllib(self, fragment: Columns) -> SampleBatch:
        """A copy of a [T, N] fragment, as this algorithm's loss wants it."""
        columns = by_env(fragment)
        logits, actions = map(torch.from_numpy, (columns["action_dist_inputs"], columns["actions"]))
        return SampleBatch(columns | {"action_logp": log_probability(logits, actions).numpy()})

    def _learning_from(self, count: int) -> None:
        self._check_finite({})  # On the next pass, torch would raise an error of its own.
        self.heartbeat("learning", min(1, self._rows_learnt / self._rows_due))
        self._rows_learnt += count


@functools.cache
def _adapted(model: Any, takes_memory: bool) -> type:
    def get_initial_state(self: Any) -> Any:
        if (state := model.get_initial_state(self)) and not takes_memory:
            raise InputError(
                "only PPO, BatchedPPO and BatchedPPG can train a recurrent model, and only in "
                "torch. Use one of those, or stack frames in place of a memory."
            )
        return state

    def forward(self: Any, input_dict: Any, state: Any, seq_lens: Any) -> Any:
        """RLlib loses `is_training` on the way to the model, and DQN never sets it."""
        learning = getattr(self, "training", False)
        if isinstance(input_dict, SampleBatch):
            input_dict.set_training(learning)
        else:
            input_dict["is_training"] = learning
        return model.forward(self, input_dict, state, seq_lens)

    return type(
        model.__name__, (model,), {"forward": forward, "get_initial_state": get_initial_state}
    )


def passed_on(config: Any, *keys: str) -> Any:
    """`config` with the experiment's values of `keys`, which RLlib knows by the same names."""
    return config.training(**{key: getattr(config.settings, key) for key in keys})


def by_env(fragment: Columns) -> Columns:
    """A copy with N × T rows: each env's steps, and then the next env's."""
    return tree.map_structure(
        lambda a: np.array(a.swapaxes(0, 1), order="C").reshape(-1, *a.shape[2:]), fragment
    )


@functools.cache
def policy_class(*parts: type) -> type:
    """The kit's additions, then its side for a framework, then RLlib's policy."""
    return type(parts[-1].__name__, parts, {})
