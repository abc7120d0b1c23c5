"""The base settings, algorithm and policy mixins that all of RLlib's built-in algorithms share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np
import torch
import tree
from pydantic import PositiveFloat, PositiveInt
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from evaluator.games.interface import BudgetSpent
from procgen_kit.experiment.settings import AlgorithmSettings, EpsilonStyle, Fraction
from procgen_kit.learning.adam import Adam
from procgen_kit.learning.losses import log_probability
from procgen_kit.learning.network import Columns, clip_gradients
from procgen_kit.learning.objective import as_scalars, model_metrics
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.model import make_network
from procgen_kit.rllib.policy import TorchPolicyMixin, set_learning_rate
from procgen_kit.rllib.stock.model import adapt_model

Space = gymnasium.Space[Any]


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
    LOSS_IS_SUM: ClassVar = False
    """Whether RLlib's loss is a sum over the steps, not a mean."""

    @classmethod
    def configure(cls, config: Any) -> Any:
        settings = config.settings
        recurrent = cls.SUPPORTS_RECURRENCE and settings.framework == "torch"
        model = config.model["custom_model"]
        config.model["custom_model"] = adapt_model(model, recurrent, cls.LOSS_IS_SUM)
        config.simple_optimizer = True  # The multi-GPU optimiser would skip `_before_minibatch`.
        config.reporting(min_time_s_per_iteration=None, min_sample_timesteps_per_iteration=0)
        config.env_runners(
            num_envs_per_env_runner=settings.num_envs,
            rollout_fragment_length=settings.rollout_fragment_length,
        )
        return config.training(
            gamma=settings.gamma, grad_clip=settings.grad_clip, train_batch_size=settings.batch_size
        )

    def setup(self, config: Any) -> None:
        super().setup(config)
        self.env_runner.sample = self.sample
        self.get_policy().on_learning = self._before_minibatch

    def sample_fragment(self) -> Columns:
        return self.spec.sample_fragment()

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
        self.spec.before_learning(batch)
        self._rows_learnt, self._rows_due = 0, len(batch) * self.config.num_epochs
        return batch

    def to_sample_batch(self, fragment: Columns) -> SampleBatch:
        """Copy a [T, N] fragment into the layout and columns that this algorithm's loss needs."""
        columns = by_env(fragment)
        logits, actions = map(torch.from_numpy, (columns["action_dist_inputs"], columns["actions"]))
        return SampleBatch(columns | {"action_logp": log_probability(logits, actions).numpy()})

    def _before_minibatch(self, count: int) -> None:
        self.check_finite({})  # Report NaNs before the next forward pass makes torch raise.
        self.spec.heartbeat("learning", min(1, self._rows_learnt / self._rows_due))
        self._rows_learnt += count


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


class StockPolicy:
    """Evaluates schedules at `now`, as RLlib's schedules support neither seconds nor resuming."""

    model: Any
    config: dict[str, Any]
    outputs: Any = None
    """An optional method that maps network inputs to logits (or Q-values) and state values."""

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        self.settings = config["settings"]
        self.now, self.exploring = 0.0, True
        self.on_learning: Callable[[int], None] = lambda rows: None
        super().__init__(observation_space, action_space, config)  # type: ignore[call-arg]

    def set_rates(self, lr: float, entropy_coeff: float | None) -> None:
        raise NotImplementedError

    def apply_schedules(self) -> None:
        s, entropy_coeff = self.settings, None
        if hasattr(s, "entropy_coeff"):
            entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        self.set_rates(scheduled(s.lr, s.lr_schedule, self.now), entropy_coeff)

    def learn_on_batch(self, minibatch: Any) -> Any:
        self.on_learning(len(minibatch))
        self.apply_schedules()
        return super().learn_on_batch(minibatch)  # type: ignore[misc]


class TorchAdapter(TorchPolicyMixin, StockPolicy):
    target_models: dict[Any, Any]

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        s = self.settings
        self.network = make_network(self, self.model, self.outputs)
        # RLlib's policies share no hook for the optimiser, but all of them step this list.
        self._optimizers = [Adam(self.model.parameters(), s.adam_epsilon, s.adam_epsilon_style)]
        for target in self._targets():
            target.eval()  # RLlib would leave dropout enabled in the target network.

    def set_rates(self, lr: float, entropy_coeff: float | None) -> None:
        set_learning_rate(self._optimizers[0], lr)
        self.cur_lr, self.entropy_coeff = lr, entropy_coeff

    def extra_grad_process(self, optimizer: Any, loss: torch.Tensor) -> dict[str, float]:
        """Clip the gradients, and return their norm before clipping and the model's metrics."""
        stats = as_scalars(model_metrics(self.model), loss.device)
        stats["grad_gnorm"] = clip_gradients(self.model, self.settings.grad_clip)
        return self.model.auxiliary_means | {name: value.item() for name, value in stats.items()}

    def state_dict(self) -> dict[str, Any]:
        targets = [target.state_dict() for target in self._targets()]
        return super().state_dict() | {"targets": targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for target, saved in zip(self._targets(), state.get("targets", ()), strict=True):
            target.load_state_dict(saved)

    def load_weights(self, weights: dict[str, Any]) -> None:
        super().load_weights(weights)
        for target in self._targets():
            target.load_state_dict(self.model.state_dict())

    def _targets(self) -> list[Any]:
        return list(getattr(self, "target_models", {}).values())


class AdaptiveKL:
    """Saves and restores the KL penalty coefficient, which RLlib adapts during training."""

    settings: Any
    kl_coeff: Any

    def state_dict(self) -> dict[str, Any]:
        adapted = getattr(self, "kl_coeff_val", self.kl_coeff)  # TensorFlow uses `kl_coeff_val`.
        return super().state_dict() | {"kl_coeff": (self.settings.kl_coeff, adapted)}  # type: ignore[misc]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)  # type: ignore[misc]
        initial, adapted = state["kl_coeff"]
        if initial != self.settings.kl_coeff:  # The user changed `kl_coeff`: use the new value.
            return
        if hasattr(self, "_set_kl_coeff"):
            self._set_kl_coeff(adapted)
        else:
            self.kl_coeff = adapted
