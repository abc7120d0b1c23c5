"""The memory of a whole process tree, with shared pages counted once."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

GIB = 2**30


class MemoryMonitor:
    def __init__(self, root: int, own_shm: bool) -> None:
        """`own_shm` says that the tree has a /dev/shm to itself, whose files then count."""
        self.peak = 0
        self._root, self._own_shm, self._next = psutil.Process(root), own_shm, 0.0

    def sample(self) -> int:
        """Measure if a measurement is due, and return the peak in bytes."""
        if (began := time.monotonic()) >= self._next:
            cost = time.thread_time()
            with suppress(psutil.NoSuchProcess):
                self.peak = max(self.peak, self._measure(self._root.children(recursive=True)))
            # The kernel walks every page to give a PSS. This holds that to 1% of one CPU.
            self._next = began + min(100 * (time.thread_time() - cost), 5.0)
        return self.peak

    def _measure(self, processes: list[psutil.Process]) -> int:
        total = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                try:
                    info = process.memory_full_info()
                    total += info.pss + info.swap
                except psutil.AccessDenied:  # A process can hide its maps, but not its size.
                    total += process.memory_info().rss
        return total + (self._unmapped_shm(processes) if self._own_shm else 0)

    def _unmapped_shm(self, processes: list[psutil.Process]) -> int:
        """A file in /dev/shm takes memory even while it is in no process's PSS."""
        used = mapped = 0
        for process in processes:
            with suppress(OSError):
                folder = Path(f"/proc/{process.pid}")
                shm = folder / "root/dev/shm"
                if shm.stat().st_dev == Path("/dev/shm").stat().st_dev:
                    continue  # The sandbox is still being built.
                if used := used or shutil.disk_usage(shm).used:
                    rollup = (folder / "smaps_rollup").read_text()
                    mapped += 1024 * sum(map(int, re.findall(r"Pss_Shmem: +(\d+)", rollup)))
        return max(0, used - mapped)
