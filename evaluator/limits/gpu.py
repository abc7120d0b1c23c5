"""Query the host's NVIDIA GPUs through `nvidia-smi`."""

import os
import re
import shutil
import subprocess
import time
from typing import NamedTuple

_WSL_PROGRAM = "/usr/lib/wsl/lib/nvidia-smi"  # WSL 2 puts it on PATH only in its own shells.


class GpuDevice(NamedTuple):
    number: str
    uuid: str
    name: str
    total: int | None
    """Total memory, in bytes. None if the driver does not report it."""
    used: int | None


def list_gpus() -> list[GpuDevice]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order."""
    found = [
        GpuDevice(index, uuid, name, _bytes(total), _bytes(used))
        for index, uuid, name, total, used in _query("index,uuid,name,memory.total,memory.used")
    ]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    allowed = []
    for entry in map(str.strip, visible.split(",")):
        matches = [card for card in found if entry == card.number or _begins_uuid(entry, card)]
        if len(matches) != 1:  # CUDA ignores an invalid entry, and every entry after it.
            break
        allowed += matches
    return allowed


def driver_version(card: GpuDevice) -> float | None:
    return _query_number(card, "driver_version")


def compute_capability(card: GpuDevice) -> float | None:
    """Return the card's compute capability. Drivers before 510 refuse a query that names it."""
    return _query_number(card, "compute_cap")


def _query_number(card: GpuDevice, field: str) -> float | None:
    found = re.match(r"\d+\.\d+", dict(_query(f"uuid,{field}")).get(card.uuid, ""))
    return float(found[0]) if found else None


def _query(fields: str) -> list[list[str]]:
    """Return a row for each working GPU. One faulty GPU makes `nvidia-smi` report a failure."""
    program = shutil.which("nvidia-smi") or _WSL_PROGRAM
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = (line.split(", ") for line in table.splitlines())
    return [row for row in rows if len(row) == len(fields.split(","))]


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) * 2**20 if mebibytes.isdigit() else None  # It may be "[N/A]".


def _begins_uuid(entry: str, card: GpuDevice) -> bool:
    return entry.startswith("GPU-") and card.uuid.lower().startswith(entry.lower())


class GpuMemoryMonitor:
    """Tracks the peak rise in a GPU's used memory, since containers hide per-process usage."""

    def __init__(self, card: GpuDevice) -> None:
        self.peak = 0
        self._uuid = card.uuid
        self._next_sample_at = 0.0
        self._baseline = self._used()

    def sample(self) -> None:
        if time.monotonic() < self._next_sample_at:
            return
        if (used := self._used()) is not None:
            self._baseline = used if self._baseline is None else self._baseline
            self.peak = max(self.peak, used - self._baseline)
        self._next_sample_at = time.monotonic() + 2

    def _used(self) -> int | None:
        return next((card.used for card in list_gpus() if card.uuid == self._uuid), None)
