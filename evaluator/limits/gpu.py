"""Query the host's NVIDIA GPUs through `nvidia-smi`."""

import os
import subprocess
import time
from typing import NamedTuple


class GpuDevice(NamedTuple):
    number: str
    uuid: str
    name: str
    total: int  # Total memory, in bytes.
    used: int  # Used memory, in bytes.


def list_gpus() -> list[GpuDevice]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` allows, or no GPUs if `nvidia-smi` fails."""
    query = "--query-gpu=index,uuid,name,memory.total,memory.used"
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    try:
        table = subprocess.check_output(command, text=True, timeout=20, stderr=subprocess.DEVNULL)
        found = [
            GpuDevice(index, uuid, name, int(total) * 2**20, int(used) * 2**20)
            for index, uuid, name, total, used in (line.split(", ") for line in table.splitlines())
        ]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    return [card for card in found if {card.number, card.uuid} & set(visible.split(","))]


class GpuMemoryMonitor:
    """Tracks the peak rise in a GPU's used memory, since containers hide per-process usage."""

    def __init__(self, uuid: str) -> None:
        self.peak = 0
        self._uuid = uuid
        self._next_sample_at = 0.0
        self._baseline = self._used()

    def sample(self) -> int:
        if time.monotonic() >= self._next_sample_at:
            self.peak = max(self.peak, self._used() - self._baseline)
            self._next_sample_at = time.monotonic() + 2
        return self.peak

    def _used(self) -> int:
        return sum(card.used for card in list_gpus() if card.uuid == self._uuid)
