"""Measure the memory of a process tree by PSS, which counts shared pages once."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

GIB = 2**30


class MemoryMonitor:
    def __init__(self, root: int, own_shm: bool) -> None:
        """Monitor the descendants of PID `root`. If `own_shm`, count their private /dev/shm too."""
        self.peak = 0
        self._root = psutil.Process(root)
        self._own_shm = own_shm
        self._next_sample_at = 0.0

    def sample(self, force: bool = False) -> int:
        """Take a measurement if one is due or forced, and return the peak so far in bytes."""
        if (began := time.monotonic()) >= self._next_sample_at or force:
            cpu_start = time.thread_time()
            with suppress(psutil.NoSuchProcess):
                self.peak = max(self.peak, self._measure(self._root.children(recursive=True)))
            # Computing PSS walks every page, so space the samples to use about 1% of one CPU.
            self._next_sample_at = began + min(100 * (time.thread_time() - cpu_start), 5.0)
        return self.peak

    def _measure(self, processes: list[psutil.Process]) -> int:
        total = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                try:
                    info = process.memory_full_info()
                    total += info.pss + info.swap
                except psutil.AccessDenied:  # A process can hide its PSS, but not its RSS.
                    total += process.memory_info().rss
        return total + (self._unmapped_shm(processes) if self._own_shm else 0)

    def _unmapped_shm(self, processes: list[psutil.Process]) -> int:
        """Return the bytes in /dev/shm that no process has mapped, which PSS does not count."""
        used = mapped = 0
        for process in processes:
            with suppress(OSError):
                folder = Path(f"/proc/{process.pid}")
                shm = folder / "root/dev/shm"
                if shm.stat().st_dev == Path("/dev/shm").stat().st_dev:
                    continue  # The sandbox has not mounted its private /dev/shm yet.
                if used := used or shutil.disk_usage(shm).used:
                    rollup = (folder / "smaps_rollup").read_text()
                    mapped += 1024 * sum(map(int, re.findall(r"Pss_Shmem: +(\d+)", rollup)))
        return max(0, used - mapped)
