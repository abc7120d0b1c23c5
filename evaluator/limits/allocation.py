"""Allocate this host's CPUs and GPU to emulate the rules' AWS instance, and report shortfalls."""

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
    exclusive_card: bool
    shortfalls: tuple[str, ...]

    def variables(self) -> dict[str, str]:
        """Return environment variables that limit libraries to the allocated CPUs and GPU."""
        threads = str(count_cores(self.cpus))
        resources = {"CPU": len(self.cpus), "GPU": int(self.card is not None)}
        return {
            **{f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS")},
            "CUDA_VISIBLE_DEVICES": self.card.uuid if self.card else "",
            "RAY_OVERRIDE_RESOURCES": json.dumps(resources),
        }

    def monitor_gpu(self) -> gpu.GpuMemoryMonitor | None:
        """Start to measure the GPU's memory, unless the GPU is shared or does not report it."""
        if self.card and self.exclusive_card and self.card.used is not None:
            return gpu.GpuMemoryMonitor(self.card)
        return None

    def lacks_gpu_memory(self, fraction: float) -> bool:
        """Return whether the agent had a GPU, but under `fraction` of the instance's GPU memory."""
        if not (self.card and self.instance.gpu):
            return False
        promised = self.instance.gpu.memory_gib * GIB
        free = (self.card.total or promised) - (self.card.used or 0)
        return not self.exclusive_card or free < fraction * promised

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
    """Return the machine's memory in bytes, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # The file contains `max` if there is no limit.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


@contextmanager
def allocate_resources(instance: Instance, jobs: int) -> Iterator[ResourceAllocation]:
    """Allocate CPUs and a GPU to one of `jobs` parallel runs, exclusively where possible."""
    allowed = sorted(os.sched_getaffinity(0), key=lambda cpu: (_core_id(cpu), cpu))
    wanted = max(1, min(instance.vcpus, len(allowed) // jobs))
    with ExitStack() as claims:
        free = _claim(claims, "cpu", allowed, wanted)
        cpus = tuple([*free, *(cpu for cpu in allowed if cpu not in free)][:wanted])
        cards = {card.uuid: card for card in gpu.list_gpus()} if instance.gpu else {}
        exclusive = _claim(claims, "gpu", cards, 1)
        card = next((cards[uuid] for uuid in [*exclusive, *cards]), None)

        memory = host_memory() / jobs / GIB
        shortfalls = []
        if len(cpus) < instance.vcpus:
            shortfalls.append(f"A game had {len(cpus)} of the instance's {instance.vcpus} vCPUs.")
        if len(free) < wanted:
            shortfalls.append("A game shared its CPUs with another game.")
        if memory < instance.memory_gib:
            available = f"The host has {memory:.1f} GiB of memory per game"
            shortfalls.append(f"{available}, less than the instance's {instance.memory_gib:g} GiB.")
        shortfalls += _gpu_shortfalls(instance, card, shared=not exclusive)
        yield ResourceAllocation(instance, cpus, card, bool(exclusive), tuple(shortfalls))


def _gpu_shortfalls(instance: Instance, card: gpu.GpuDevice | None, shared: bool) -> Iterator[str]:
    if not instance.gpu:
        return
    if not card:
        yield f"The instance has a {instance.gpu.name}, but this host has no GPU."
        return
    if instance.gpu.name not in card.name:
        yield f"The GPU was a {card.name}, not the instance's {instance.gpu.name}."
    if card.total and card.total < instance.gpu.memory_gib * GIB:
        yield f"The GPU has {card.total / GIB:.1f} GiB of memory, less than the instance's GPU."
    if shared:
        yield "A game shared its GPU with another game, so GPU memory was not monitored."
    elif card.used is None:
        yield "The GPU's driver does not report its memory, so GPU memory was not monitored."


def _claim(claims: ExitStack, kind: str, names: Iterable[Any], count: int) -> list[Any]:
    """Lock up to `count` of `names` by binding abstract sockets, freed if this process dies."""
    claimed: list[Any] = []
    for name in names:
        if len(claimed) == count:
            break
        claim = claims.enter_context(socket.socket(socket.AF_UNIX))
        with suppress(OSError):
            claim.bind(f"\0procgen-kit-{kind}-{name}")
            claimed.append(name)
    return claimed


def count_cores(cpus: Iterable[int]) -> int:
    return len({_core_id(cpu) for cpu in cpus})


def _core_id(cpu: int) -> str:
    """Return an ID of the CPU's physical core, which its hyperthreads share."""
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)
