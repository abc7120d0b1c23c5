"""The part of this host that stands in for the instance, and how it falls short of one."""

import json
import os
import platform
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from evaluator.limits import gpu
from evaluator.limits.memory import GIB
from evaluator.rules.rules import Instance


@dataclass(frozen=True)
class ResourceAllocation:
    instance: Instance
    cpus: tuple[int, ...]
    card: gpu.GpuDevice | None
    own_card: bool
    shortfalls: tuple[str, ...]

    def variables(self) -> dict[str, str]:
        """So that libraries size themselves to the seat, and not to the host."""
        threads = str(len({_core(cpu) for cpu in self.cpus}))
        resources = {"CPU": len(self.cpus), "GPU": int(self.card is not None)}
        return {
            **dict.fromkeys(
                ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads
            ),
            "CUDA_VISIBLE_DEVICES": self.card.uuid if self.card else "",
            "RAY_OVERRIDE_RESOURCES": json.dumps(resources),
        }

    def hardware(self) -> dict[str, Any]:
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {
            "cpu": models[0] if models else platform.machine(),
            "cpus": len(self.cpus),
            "memory_gib": round(host_memory() / GIB, 1),
            "gpu": self.card and self.card.name,
            "platform": platform.platform(),
        }


def host_memory() -> int:
    """In bytes: the machine's, or the container's if that is less."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # The file says `max` where there is no limit.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


@contextmanager
def allocate_resources(instance: Instance, jobs: int) -> Iterator[ResourceAllocation]:
    """CPUs and a GPU that no other game on this host holds, if there are any, for one of `jobs`."""
    allowed = sorted(os.sched_getaffinity(0), key=lambda cpu: (_core(cpu), cpu))
    wanted = max(1, min(instance.vcpus, len(allowed) // jobs))
    with ExitStack() as held:
        free = _claim(held, "cpu", allowed, wanted)
        cpus = tuple([*free, *(cpu for cpu in allowed if cpu not in free)][:wanted])
        cards = {card.uuid: card for card in gpu.list_gpus()} if instance.gpu else {}
        own = _claim(held, "gpu", cards, 1)
        card = next((cards[uuid] for uuid in [*own, *cards]), None)

        memory, shortfalls = host_memory() / jobs / GIB, []
        if len(cpus) < instance.vcpus:
            shortfalls.append(f"A game had {len(cpus)} of the instance's {instance.vcpus} vCPUs.")
        if len(free) < wanted:
            shortfalls.append("A game shared its CPUs with another.")
        if memory < instance.memory_gib:
            shortfalls.append(
                f"The host has {memory:.1f} GiB for each game, "
                f"short of the instance's {instance.memory_gib:g}."
            )
        shortfalls += _gpu_shortfalls(instance, card, bool(own))
        yield ResourceAllocation(instance, cpus, card, bool(own), tuple(shortfalls))


def _gpu_shortfalls(instance: Instance, card: gpu.GpuDevice | None, own: bool) -> Iterator[str]:
    if not instance.gpu:
        return
    if not card:
        yield f"The instance has a {instance.gpu.name}, and this host has no GPU."
        return
    if instance.gpu.name not in card.name:
        yield f"The GPU was a {card.name}, and not the instance's {instance.gpu.name}."
    if card.total < instance.gpu.memory_gib * GIB:
        yield f"The GPU has {card.total / GIB:.1f} GiB, less than the instance's."
    if not own:
        yield "A game shared its GPU with another, so the GPU's memory was not watched."


def _claim(held: ExitStack, kind: str, names: Iterable[Any], count: int) -> list[Any]:
    """Up to `count` of `names`. A claim is a socket's name, which is freed when its holder dies."""
    claimed: list[Any] = []
    for name in names:
        if len(claimed) == count:
            break
        claim = held.enter_context(socket.socket(socket.AF_UNIX))
        with suppress(OSError):
            claim.bind(f"\0procgen-kit-{kind}-{name}")
            claimed.append(name)
    return claimed


def _core(cpu: int) -> str:
    """The same for the two threads of one core."""
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)
