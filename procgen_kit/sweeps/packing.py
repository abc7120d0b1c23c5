"""Decide how many of a sweep's runs train at once, and each run's CPUs and share of a GPU."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from evaluator.documents.errors import InputError
from evaluator.limits.memory import GIB
from procgen_kit.cluster.nodes import Node, free_gpu_gib
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.sweeps.plan import SweepPlan
from procgen_kit.training.watchdog import supervise

_MAX_CPUS_PER_RUN = 16
_DEFAULT_GPU_GIB, _DEFAULT_RUN_GIB = 14.5, 3.5  # If they cannot be measured: four runs on a T4.
_RAY_RESOLUTION = 10_000  # Ray counts resources in steps of 0.0001.


class Packing(NamedTuple):
    """The CPUs and the fraction of a GPU that each run gets, and the number of concurrent runs."""

    cpus: int
    gpus: float
    concurrent_runs: int

    def __str__(self) -> str:
        gpus = f" and {self.gpus:.2g} of a GPU" if self.gpus else ""
        return (
            f"Up to {self.concurrent_runs} runs at a time, each with {self.cpus} of the CPUs{gpus}"
        )


def pack_runs(plan: SweepPlan, nodes: list[Node], run_gpu_gib: Callable[[], float]) -> Packing:
    """Maximise concurrent runs, which scale better than threads, then share out the spare CPUs.

    `run_gpu_gib` returns the GPU memory that one run needs, or 0 if the runs use no GPU.
    """
    sweep = plan.sweep
    runs = plan.num_trials * len(plan.pairs)
    gpus = _gpu_share(sweep.gpus_per_run, runs, nodes, run_gpu_gib)

    def node_capacity(node: Node, cpus: int) -> int:
        by_gpus = node.gpus * int(1 / gpus) if gpus else runs
        return int(min(node.cpus // cpus, node.memory_gib // sweep.memory_gib_per_run, by_gpus))

    def capacity(cpus: int) -> int:
        return sum(node_capacity(node, cpus) for node in nodes)

    min_cpus = min(sweep.cpus_per_run or 1, max(1, *(node.cpus for node in nodes)))
    if not (concurrent_runs := min(runs, capacity(min_cpus))):
        raise InputError(
            f"no node has room for a run of {min_cpus} CPUs and {sweep.memory_gib_per_run:g} GiB. "
            "Lower sweep.memory_gib_per_run, or start a worker node."
        )
    cpu_counts = (
        n for n in range(min_cpus, _MAX_CPUS_PER_RUN + 1) if capacity(n) >= concurrent_runs
    )
    return Packing(min_cpus if sweep.cpus_per_run else max(cpu_counts), gpus, concurrent_runs)


def _gpu_share(
    requested: float | None, runs: int, nodes: list[Node], run_gpu_gib: Callable[[], float]
) -> float:
    if not (total_gpus := sum(node.gpus for node in nodes)):
        return 0
    if requested is not None:
        return requested
    if not (needed := run_gpu_gib()):
        return 0
    sizes = [node.gpu_memory_gib for node in nodes if node.gpus]
    free = min(_DEFAULT_GPU_GIB if size is None else size for size in sizes)
    runs_per_gpu = max(1, min(int(free / needed), -(-runs // total_gpus)))
    return _RAY_RESOLUTION // runs_per_gpu / _RAY_RESOLUTION


def largest_gpu_gib(trials: list[Experiment], registry: PluginRegistry) -> float:
    """Estimate the GPU memory of the trial that needs the most. It is 0 if no trial uses a GPU."""
    on_gpu = {_sizes(trial): trial for trial in trials if trial.config.num_gpus != 0}
    return max((_estimate_gpu_gib(trial, registry) for trial in on_gpu.values()), default=0)


def _sizes(trial: Experiment) -> str:
    """Describe the settings that decide a trial's memory. Equal trials are estimated once."""
    config = trial.config
    sizes = [value for key, value in config if key.endswith(("_size", "augmentation_mode"))]
    text = str([trial.run, trial.env, config.model, config.wrappers, config.batch_size, *sizes])
    return re.sub(r"\d+\.\d+", "", text)  # Leave out rates, such as a model's dropout.


def _estimate_gpu_gib(trial: Experiment, registry: PluginRegistry) -> float:
    from procgen_kit.training.gpu_costs import estimate_gpu_gib

    if trial.config.framework == "torch":
        with suppress(Exception):  # A trial that cannot train reports why in its own runs.
            return estimate_gpu_gib(trial, registry)
    return _DEFAULT_RUN_GIB


def describe_this_machine(plan: SweepPlan, trials: list[Experiment]) -> Node:
    """Return this machine as a node, with the GPUs that the runs can use. Print why if none."""
    import torch

    from procgen_kit.learning.execution.gpu_check import check_gpus
    from procgen_kit.learning.execution.hardware import allowed_cpus

    node = Node(allowed_cpus(), 0, psutil.virtual_memory().available / GIB)
    if plan.sweep.gpus_per_run == 0 or all(trial.config.num_gpus == 0 for trial in trials):
        return node
    framework = trials[0].config.framework
    check = functools.partial(check_gpus, framework)
    # Run the kernel in another process, or this one would hold GPU memory for the whole sweep.
    runs_kernel = framework == "torch" and torch.cuda.is_available()
    status = supervise(check, "spawn") if runs_kernel else check()
    if status.problem:
        print(f"Note: running on the CPU, because {status.problem}")
    return node._replace(gpus=status.usable, gpu_memory_gib=free_gpu_gib())
