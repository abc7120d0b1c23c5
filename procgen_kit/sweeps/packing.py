"""How many runs go at once, and what each gets."""

from typing import NamedTuple

from evaluator.documents.errors import InputError
from procgen_kit.rllib.nodes import Node
from procgen_kit.sweeps.plan import Plan

_MOST_CPUS, _MOST_ON_A_GPU = 16, 4


class Packing(NamedTuple):
    cpus: int
    gpus: float
    at_once: int

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} of a GPU" * bool(self.gpus)
        return f"Up to {self.at_once} runs at a time, each with {self.cpus} of the CPUs{gpus}"


def pack(plan: Plan, nodes: list[Node]) -> Packing:
    """Runs side by side waste less than one run on many cores, so cores are shared out last."""
    s, runs, total_gpus = plan.sweep, plan.count * len(plan.pairs), sum(n.gpus for n in nodes)
    gpus = min(s.gpus_per_run or 0, total_gpus)
    if s.gpus_per_run is None and total_gpus:
        gpus = 1 / min(_MOST_ON_A_GPU, -(-runs // total_gpus))

    def room(cpus: int) -> int:
        return sum(
            int(
                min(
                    n.cpus // cpus,
                    n.memory_gib // s.memory_gib_per_run,
                    n.gpus * int(1 / gpus) if gpus else runs,
                )
            )
            for n in nodes
        )

    least = min(s.cpus_per_run or 1, max(1, *(node.cpus for node in nodes)))
    if not (at_once := min(runs, room(least))):
        raise InputError(
            f"no node has room for a run of {least} CPUs and {s.memory_gib_per_run:g} GiB. "
            "Lower sweep.memory_gib_per_run, or start a worker node."
        )
    roomy = (n for n in range(least, _MOST_CPUS + 1) if room(n) >= at_once)
    return Packing(least if s.cpus_per_run else max(roomy), gpus, at_once)
