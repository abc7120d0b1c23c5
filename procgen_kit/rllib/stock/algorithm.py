"""The base settings, algorithm and policy mixins that all of RLlib's built-in algorithms share."""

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
    precision: Literal["fp32"] = "fp32"  # RLlib runs the update, in fp32, with no micro-batches.
    micro_batch_size: None = None

    @property
    def fragments(self) -> int:
        return self.fragments_per_batch


class StockAlgorithm(KitAlgorithm):
    """Adapts a built-in RLlib algorithm. List this class before that algorithm in the bases."""

    SUPPORTS_RECURRENCE: ClassVar = False

    @classmethod
    def configure(cls, config: Any) -> Any:
        settings = config.settings
        recurrent = cls.SUPPORTS_RECURRENCE and settings.framework == "torch"
        config.model["custom_model"] = _adapt_model(config.model["custom_model"], recurrent)
        config.simple_optimizer = True  # The multi-GPU optimiser has no per-minibatch hook.
        config.reporting(min_time_s_per_iteration=None, min_sample_timesteps_per_iteration=0)
        config.env_runners(
            num_envs_per_env_runner=settings.num_envs, rollout_fragment_length=settings.rollout_fragment_length
        )
        return config.training(gamma=settings.gamma, grad_clip=settings.grad_clip, train_batch_size=settings.batch_size)

    def setup(self, config: Any) -> None:
        super().setup(config)
        self.env_runner.sample = self.sample
        self.get_policy().on_learning = self._before_minibatch

    def sample(self) -> SampleBatch:
        """Sample a batch. RLlib's training step calls this instead of its own env runner."""
        batches: list[SampleBatch] = []
        try:
            while len(batches) < self.settings.fragments:
                batches.append(self.to_sample_batch(self.sample_fragment()))
        except BudgetSpent:
            if not batches:
                raise
        batch = concat_samples(batches) if len(batches) > 1 else batches[0]
        self.before_learning(batch)
        self._rows_learnt, self._rows_due = 0, len(batch) * self.config.num_epochs
        return batch

    def to_sample_batch(self, fragment: Columns) -> SampleBatch:
        """Copy a [T, N] fragment into the layout and columns that this algorithm's loss needs."""
        columns = by_env(fragment)
        logits, actions = map(torch.from_numpy, (columns["action_dist_inputs"], columns["actions"]))
        return SampleBatch(columns | {"action_logp": log_probability(logits, actions).numpy()})

    def _before_minibatch(self, count: int) -> None:
        self._check_finite({})  # Report NaNs before the next forward pass makes torch raise.
        self.heartbeat("learning", min(1, self._rows_learnt / self._rows_due))
        self._rows_learnt += count


@functools.cache
def _adapt_model(model: Any, allow_recurrent: bool) -> type:
    def get_initial_state(self: Any) -> Any:
        if (state := model.get_initial_state(self)) and not allow_recurrent:
            raise InputError(
                "only PPO, BatchedPPO and BatchedPPG can train a recurrent model, and only in "
                "torch. Use one of those, or stack frames instead."
            )
        return state

    def forward(self: Any, input_dict: Any, state: Any, seq_lens: Any) -> Any:
        """Restore `is_training`, which RLlib drops before calling the model and DQN never sets."""
        learning = getattr(self, "training", False)
        if isinstance(input_dict, SampleBatch):
            input_dict.set_training(learning)
        else:
            input_dict["is_training"] = learning
        return model.forward(self, input_dict, state, seq_lens)

    methods = {"forward": forward, "get_initial_state": get_initial_state}
    return type(model.__name__, (model,), methods)


def copy_settings(config: Any, *keys: str) -> Any:
    """Copy `keys` from the experiment's settings to RLlib's `config`, and return the config."""
    return config.training(**{key: getattr(config.settings, key) for key in keys})


def by_env(fragment: Columns) -> Columns:
    """Copy a [T, N] fragment into N × T rows, in which each env's steps are consecutive."""
    return tree.map_structure(
        lambda a: np.array(a.swapaxes(0, 1), order="C").reshape(-1, *a.shape[2:]), fragment
    )


@functools.cache
def policy_class(*parts: type) -> type:
    """Build a policy class from `parts`: algorithm mixins, a framework adapter, RLlib's policy."""
    return type(parts[-1].__name__, parts, {})
