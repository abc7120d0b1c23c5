"""Estimate on a CPU what an experiment costs on a GPU: kernel launches, host time and memory.

Each estimate trains on a scaled-down batch: fewer envs, with minibatches smaller in proportion.
Such a batch runs the same operations as a full batch, on fewer rows.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import tree

from evaluator.limits.memory import GIB
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.learning.execution import config as execution
from procgen_kit.learning.execution.operation_count import OperationCounter
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.sampling.episodes import ROLLOUT_ENVS
from procgen_kit.sampling.sampler import EnvState
from procgen_kit.training.loop import train_batch
from procgen_kit.training.profile import StepCosts, short_run
from procgen_kit.training.run import TrainingRun

CUDA_CONTEXT_GIB = 0.6  # Assumed, for CUDA's own code and cuDNN's workspace.
ALLOCATOR_FACTOR = 1.25  # Assumed: torch's allocator reserves more than its tensors hold.
_ACTING_PASSES = 10
T = TypeVar("T")


class HostWork(NamedTuple):
    """What the CPU does to keep a GPU busy, apart from stepping the envs."""

    launches: float
    seconds: float
    """The CPU time outside torch's operations: in Python, autograd, RLlib and the sampler."""

    def per(self, count: float) -> "HostWork":
        return HostWork(self.launches / count, self.seconds / count)


class GpuCosts(NamedTuple):
    training: HostWork
    """Per engine step, as is `rollout`."""
    rollout: HostWork
    memory_gib: float


def count_gpu_costs(experiment: Experiment, registry: PluginRegistry, costs: StepCosts) -> GpuCosts:
    return _with_fp32_fallback(lambda each: _count_costs(each, registry, costs), experiment)


def estimate_gpu_gib(experiment: Experiment, registry: PluginRegistry) -> float:
    """Estimate a torch run's peak GPU memory, by extrapolating from two numbers of envs."""
    return _with_fp32_fallback(lambda each: _estimate_gib(each, registry), experiment)


def _with_fp32_fallback(estimate: Callable[[Experiment], T], experiment: Experiment) -> T:
    """As on a GPU, `precision: auto` turns to fp32 if the model fails in fp16."""
    try:
        return estimate(experiment)
    except Exception:
        if experiment.config.precision != "auto":
            raise
    return estimate(experiment.with_config({"precision": "fp32"}))


def _count_costs(experiment: Experiment, registry: PluginRegistry, costs: StepCosts) -> GpuCosts:
    envs = _fewest_envs(experiment)
    with _scaled_down_run(experiment, registry, envs) as run:
        policy, inputs = run.policy, EnvState(run.envs.env).inputs
        _measure(lambda: train_batch(run))  # The first batch also sets things up.
        before = run.counters.steps
        batch = _measure(lambda: train_batch(run))
        steps = run.counters.steps - before
        passes = _measure(lambda: [policy.act(inputs) for _ in range(_ACTING_PASSES)])
    batch = batch._replace(seconds=max(0, batch.seconds - costs.env_seconds * steps))
    return GpuCosts(
        training=batch.per(steps * experiment.config.num_envs / envs),
        rollout=passes.per(_ACTING_PASSES * ROLLOUT_ENVS / costs.decisions),
        memory_gib=_estimate_gib(experiment, registry),
    )


def _estimate_gib(experiment: Experiment, registry: PluginRegistry) -> float:
    envs = _fewest_envs(experiment)
    small, large = (_peak_bytes(experiment, registry, count) for count in (envs, 2 * envs))
    tensors = small + (large - small) * (experiment.config.num_envs - envs) / envs
    return CUDA_CONTEXT_GIB + ALLOCATOR_FACTOR * tensors / GIB


def _peak_bytes(experiment: Experiment, registry: PluginRegistry, envs: int) -> int:
    with _scaled_down_run(experiment, registry, envs) as run:
        with OperationCounter() as counter:
            train_batch(run)
        # The counter misses what no operation made: the weights, and the batch that is uploaded.
        weights = sum(each.nbytes for each in run.policy.model.parameters())
        observation = sum(x.nbytes for x in tree.flatten(run.envs.env.observation_space.sample()))
        return counter.peak_bytes + weights + observation * run.algorithm.settings.batch_size


def _measure(work: Callable[[], object]) -> HostWork:
    seconds, counter = _seconds_outside_operations(work)
    return HostWork(counter.launches, max(0, seconds - counter.operations * _counter_overhead()))


def _seconds_outside_operations(work: Callable[[], object]) -> tuple[float, OperationCounter]:
    with OperationCounter() as counter:
        began = time.thread_time()
        work()
        return time.thread_time() - began - counter.seconds, counter


@functools.cache
def _counter_overhead() -> float:
    """Return the seconds that torch takes to pass one operation to the counter and back."""
    x = torch.zeros(1)
    seconds, counter = _seconds_outside_operations(lambda: [x + x for _ in range(1000)])
    return seconds / counter.operations


def _minibatch_sizes(experiment: Experiment) -> dict[str, int]:
    suffixes = ("minibatch_size", "micro_batch_size")
    sizes = {key: size for key, size in experiment.config if key.endswith(suffixes)}
    return {key: size for key, size in sizes.items() if isinstance(size, int)}


def _fewest_envs(experiment: Experiment) -> int:
    """Return the fewest envs with which a scaled minibatch still holds a recurrent sequence."""
    settings = experiment.config
    smallest = min(_minibatch_sizes(experiment).values(), default=settings.batch_size)
    rows = max(2, min(settings.model.max_seq_len, settings.rollout_fragment_length))
    return min(settings.num_envs, math.ceil(settings.num_envs * rows / smallest))


@contextmanager
def _scaled_down_run(
    experiment: Experiment, registry: PluginRegistry, envs: int
) -> Iterator[TrainingRun]:
    """Build the algorithm with `envs` envs, to run on the CPU in the way that a T4 would run it."""
    scale = envs / experiment.config.num_envs
    changes: dict[str, Any] = {"num_gpus": 0, "cpu_kernels": False, "micro_batch_size": None}
    changes |= {key: math.ceil(size * scale) for key, size in _minibatch_sizes(experiment).items()}
    with (
        mock.patch.object(execution, "fastest_precision", return_value="fp16"),
        short_run(experiment, registry, num_envs_per_env_runner=envs, **changes) as run,
    ):
        yield run
