"""Decide how many of a sweep's runs train at once, and each run's CPUs and share of a GPU."""

from collections.abc import Callable
from typing import NamedTuple

from evaluator.documents.errors import InputError
from procgen_kit.cluster.nodes import Node
from procgen_kit.sweeps.plan import SweepPlan

_MAX_CPUS_PER_RUN = 16
_DEFAULT_GPU_GIB = 14.5  # For a GPU that does not report its memory: what a T4 has free.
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


def pack_runs(
    plan: SweepPlan, nodes: list[Node], run_gpu_gib: Callable[[], float] | None
) -> Packing:
    """Maximise concurrent runs, which scale better than threads, then share out the spare CPUs.

    `run_gpu_gib` returns the GPU memory that one run needs. It is None if the runs use no GPU.
    """
    sweep = plan.sweep
    runs = plan.num_trials * len(plan.pairs)
    gpus = _gpu_share(sweep.gpus_per_run, runs, nodes, run_gpu_gib) if run_gpu_gib else 0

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
    if runs <= total_gpus:
        return 1
    sizes = [node.gpu_memory_gib for node in nodes if node.gpus]
    free = min(_DEFAULT_GPU_GIB if size is None else size for size in sizes)
    runs_per_gpu = max(1, min(int(free / run_gpu_gib()), -(-runs // total_gpus)))
    return _RAY_RESOLUTION // runs_per_gpu / _RAY_RESOLUTION
