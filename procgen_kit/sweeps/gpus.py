"""Find the GPUs that a sweep can use on this machine, and the GPU memory that its runs need."""

import functools
from collections.abc import Callable

from evaluator.limits.capacity import available_memory, count_cpus
from evaluator.limits.memory import GIB
from procgen_kit.cluster.nodes import Node, free_gpu_gib
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.sweeps.plan import SweepPlan
from procgen_kit.training.watchdog import supervise

_MAX_TRIALS_ESTIMATED = 8
_DEFAULT_RUN_GIB = 3.5  # Four such runs fit on a T4.


def describe_this_machine(plan: SweepPlan, trials: list[Experiment]) -> Node:
    """Return this machine as a node, with the GPUs that the runs can use. Print why if none."""
    import torch

    from procgen_kit.learning.execution.gpu_check import check_gpus

    node = Node(count_cpus(), 0, available_memory() / GIB)
    if plan.sweep.gpus_per_run == 0 or not _on_gpu(trials):
        return node
    framework = trials[0].config.framework
    check = functools.partial(check_gpus, framework)
    # Run the kernel in another process, or this one would hold GPU memory for the whole sweep.
    runs_kernel = framework == "torch" and torch.cuda.is_available()
    status = supervise(check, "spawn") if runs_kernel else check()
    if status.problem:
        note(f"running on the CPU, because {status.problem}")
    return node._replace(gpus=status.usable, gpu_memory_gib=free_gpu_gib())


def gpu_memory_estimator(
    trials: list[Experiment], registry: PluginRegistry, say: Callable[[str], None]
) -> Callable[[], float] | None:
    """Return a function that estimates the largest trial's GiB, or None if no trial uses a GPU."""

    def estimate() -> float:
        distinct = list({_without_coefficients(each): each for each in _on_gpu(trials)}.values())
        chosen = distinct[:: -(-len(distinct) // _MAX_TRIALS_ESTIMATED)]
        say(f"Estimating GPU memory, from {len(chosen)} of {len(trials):,} trials")
        largest = max(_estimate_gib(trial, registry, say) for trial in chosen)
        say(f"A run needs up to {largest:.1f} GiB of GPU memory")
        return largest

    return estimate if _on_gpu(trials) else None


def _on_gpu(trials: list[Experiment]) -> list[Experiment]:
    return [trial for trial in trials if trial.config.num_gpus != 0]


def _without_coefficients(trial: Experiment) -> str:
    """Describe a trial without `config`'s floats, such as `lr`, which do not affect its memory."""
    settings = [value for _, value in trial.config if not isinstance(value, float)]
    return str([trial.run, trial.env, *settings])


def _estimate_gib(trial: Experiment, registry: PluginRegistry, say: Callable[[str], None]) -> float:
    from procgen_kit.training.gpu_costs import estimate_gpu_gib

    why = "only torch runs can be measured."
    if trial.config.framework == "torch":
        try:
            return estimate_gpu_gib(trial, registry)
        except Exception as error:  # If the trial cannot train at all, its own runs report that.
            why = f"its short run failed: {locate_error(error, registry.submission)}"
    note(f"assuming {_DEFAULT_RUN_GIB} GiB for a trial, because {why}", say)
    return _DEFAULT_RUN_GIB
