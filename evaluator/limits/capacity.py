"""The CPUs and memory that this process may use, within any container's or Slurm job's cgroup."""

import functools
import os
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PROC = Path("/proc/self")
# The files of each limit, in version 2 of cgroups and then in version 1.
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cpus() -> list[int]:
    """Return the CPUs to run on, with each core's hyperthreads next to each other.

    A CPU quota names no CPUs, so it is turned into a block of that many. Every process of a cgroup
    picks the same block, and other cgroups on the host tend to pick other blocks.
    """
    cpus = sorted(os.sched_getaffinity(0), key=lambda cpu: (_core_id(cpu), cpu))
    quota, cgroup = min(_cpu_quotas(), default=(len(cpus), Path()))
    count = max(1, min(int(quota), len(cpus)))
    block = zlib.crc32(os.fsencode(f"{socket.gethostname()}{cgroup}")) % (len(cpus) // count)
    return cpus[block * count : (block + 1) * count]


def count_cpus() -> int:
    return len(usable_cpus())


def count_cores(cpus: Iterable[int]) -> int:
    return len({_core_id(cpu) for cpu in cpus})


def total_memory() -> int:
    """Return the machine's memory in bytes, or a cgroup's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """Return the bytes that can still be allocated before the machine or a cgroup runs out."""
    left = (max(0, limit - used) for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def _cpu_quotas() -> Iterator[tuple[float, Path]]:
    for cgroup in _cgroups(_PROC):
        for names in _CPU_QUOTA_FILES:
            with suppress(OSError, ValueError):  # With no limit, the quota is `max` or -1.
                quota, period = (int(n) for f in names for n in (cgroup / f).read_text().split())
                if quota > 0:
                    yield quota / period, cgroup


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each limit, and the bytes in use under it, less the file cache that can be dropped."""
    for cgroup in _cgroups(_PROC):
        for limit_file, usage_file, cache_key in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # With no limit, the file contains `max`.
                limit, used = (int((cgroup / f).read_text()) for f in (limit_file, usage_file))
                stats = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
                yield limit, used - int(stats.get(cache_key, 0))


@functools.cache
def _cgroups(proc: Path) -> list[Path]:
    """Return the folders of this process's cgroups and their ancestors, whose limits bind too."""
    folders: list[Path] = []
    with suppress(FileNotFoundError):  # The kernel has no cgroups.
        memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
            _, _, _, root, mount, *_, kind, _, options = line.split(" ")
            mounted = {"cgroup2": {""}, "cgroup": set(options.split(","))}.get(kind, set())
            for _, controllers, path in memberships:
                if set(controllers.split(",")) <= mounted and Path(path).is_relative_to(root):
                    own = Path(path).relative_to(root)
                    folders += [mount / each for each in (own, *own.parents)]
    return folders


def _core_id(cpu: int) -> str:
    """Return an ID of the CPU's physical core, which its hyperthreads share."""
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)
