"""The base of every algorithm: RLlib's `Algorithm`, adapted to learn from the kit's batches.

RLlib's own sampler loops over envs in Python, and steps ahead of the batches that it returns, so
it cannot keep to an exact step limit. The run's loop is in `training/loop.py`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar
from unittest import mock

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env import env_runner_group

from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.columns import Columns
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import Diverged
from procgen_kit.rllib.config import rllib_config
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.monitor import Counters
from procgen_kit.sampling.batched import BatchedEnv


@dataclass(frozen=True)
class AlgorithmSpec:
    """What a run gives to its algorithm."""

    experiment: Experiment
    registry: PluginRegistry
    run: RunFolder
    env: BatchedEnv
    counters: Counters
    gpus: float
    each_model_option: bool
    sample_fragment: Callable[[], Columns]
    """Samples [T, N, ...] arrays."""
    before_learning: Callable[[Mapping[str, Any]], None]
    """Passes a batch to the callbacks."""
    heartbeat: Callable[[str, float], None]
    """To be called often, with a phase and its finished fraction. Raises `Stopped` at a limit."""


class KitAlgorithm(Algorithm):
    """To combine it with an RLlib algorithm, list this class as the first base."""

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """The keys that the experiment's `config` may have."""

    def __init__(self, spec: AlgorithmSpec) -> None:
        self._subclass_attributes = set(vars(self))
        self.spec = spec
        self.settings: Any = spec.experiment.config
        self.env = spec.env
        self.counters = spec.counters
        config = rllib_config(
            type(self), spec.experiment, spec.registry, spec.env, spec.gpus, spec.each_model_option
        )
        # Mock Ray, or RLlib would start it to put its config in the object store, with no workers.
        with mock.patch.object(env_runner_group, "ray"):
            super().__init__(config)

    @classmethod
    def configure(cls, config: Any) -> Any:
        """Complete RLlib's `AlgorithmConfig`, which has the spaces, the model and `settings`."""
        return config

    @classmethod
    def notes(cls, experiment: Experiment, registry: PluginRegistry) -> list[str]:
        """Warnings to print before training."""
        return []

    def setup(self, config: Any) -> None:
        super().setup(config)
        self.rllib_attributes = [
            name for name in vars(self).keys() - self._subclass_attributes if name.startswith("_")
        ]

    def learn(self) -> dict[str, float]:
        """Sample a batch and learn from it. Return the statistics to log."""
        stats = self.train()["info"]["learner"]["default_policy"]["learner_stats"]
        return {name: float(value) for name, value in stats.items()}

    def check_finite(self, stats: Mapping[str, float]) -> None:
        bad = [name for name, value in stats.items() if "loss" in name and not math.isfinite(value)]
        if not self.get_policy().is_finite():
            bad.append("the weights")
        if bad:
            raise Diverged(
                f"NaN or infinity in {', '.join(bad)} at step {self.counters.steps:,}. "
                "Try a lower lr or `precision: fp32`, and check what your wrappers return."
            )

    def state_dict(self) -> dict[str, Any]:
        """The algorithm's part of a checkpoint. To save more, extend this and `load_state_dict`."""
        return {"policy": self.get_policy().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.get_policy().load_state_dict(state["policy"])

    def _setup_logdir(self) -> None:
        self._logdir = str(self.spec.run.path)  # Otherwise RLlib makes a folder in ~/ray_results.
