"""The host's NVIDIA GPUs, through `nvidia-smi`."""

import os
import subprocess
import time
from typing import NamedTuple


class GpuDevice(NamedTuple):
    number: str
    uuid: str
    name: str
    total: int
    used: int
    """In bytes, as is `total`."""


def list_gpus() -> list[GpuDevice]:
    """Those that `CUDA_VISIBLE_DEVICES` allows. There are none where `nvidia-smi` fails."""
    query = [
        "--query-gpu=index,uuid,name,memory.total,memory.used",
        "--format=csv,noheader,nounits",
    ]
    try:
        table = subprocess.check_output(
            ["nvidia-smi", *query], text=True, timeout=20, stderr=subprocess.DEVNULL
        )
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
    """The rise in a card's used memory. Per-process figures are not to be had in a container."""

    def __init__(self, uuid: str) -> None:
        self.peak = 0
        self._uuid, self._next = uuid, 0.0
        self._before = self._used()

    def sample(self) -> int:
        if time.monotonic() >= self._next:
            self.peak = max(self.peak, self._used() - self._before)
            self._next = time.monotonic() + 2
        return self.peak

    def _used(self) -> int:
        return sum(card.used for card in list_gpus() if card.uuid == self._uuid)
