"""Query the host's NVIDIA GPUs through NVML, the driver's library, and find their device files."""

import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

_DEVICES = Path("/dev")
_DRIVER = Path("/proc/driver/nvidia")


class GpuDevice(NamedTuple):
    """A whole GPU, or one MIG device of a partitioned GPU."""

    number: str
    uuid: str
    name: str
    total: int | None
    """Total memory, in bytes. None if the driver does not report it."""
    used: int | None
    physical_uuid: str


def list_gpus() -> list[GpuDevice]:
    """Return the devices that `CUDA_VISIBLE_DEVICES` allows, in its order."""
    found = _all_devices()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    allowed = []
    for entry in map(str.strip, visible.split(",")):
        matches = [card for card in found if _is_named(card, entry)]
        # CUDA ignores an invalid entry, and every entry after it.
        if len({card.number for card in matches}) != 1:
            break
        allowed.append(matches[0])
    return allowed


def device_files(card: GpuDevice) -> list[Path]:
    """Return what a sandbox must show for CUDA to use `card`, and no other GPU."""
    if not (_DEVICES / "nvidia-uvm").exists():
        # The first CUDA program after a boot runs this setuid helper, which a sandbox forbids.
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True, timeout=60)
    others = set()
    for description in (path.read_text() for path in _DRIVER.glob("gpus/*/information")):
        found = re.search(r"(?s)UUID:\s+(GPU-[\w-]+).*Device Minor:\s+(\d+)", description)
        if found and found[1] != card.physical_uuid:
            others.add(f"nvidia{found[2]}")
    files = [*_DEVICES.glob("nvidia*"), *_DEVICES.glob("dxg")]  # Under WSL 2, dxg is the GPU.
    return [file for file in files if file.name not in others]


def driver_version() -> float | None:
    """Return the driver's major and minor version: 580.65 for 580.65.06."""
    with suppress(pynvml.NVMLError, ValueError), _nvml():
        return float(".".join(pynvml.nvmlSystemGetDriverVersion().split(".")[:2]))
    return None


def compute_capability(card: GpuDevice) -> float | None:
    with suppress(pynvml.NVMLError), _nvml():
        handle = pynvml.nvmlDeviceGetHandleByIndex(int(card.number))
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return float(f"{major}.{minor}")
    return None


@contextmanager
def _nvml() -> Iterator[None]:
    """Start NVML for one block, so that no fork inherits it. With no driver, raises `NVMLError`."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _all_devices() -> list[GpuDevice]:
    found: list[GpuDevice] = []
    with suppress(pynvml.NVMLError), _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # One faulty GPU must not hide the others.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                card = GpuDevice(str(index), uuid, _name(handle), *_memory(handle), uuid)
                found += list(_mig_devices(card, handle)) or [card]
    return found


def _mig_devices(card: GpuDevice, handle: Any) -> Iterator[GpuDevice]:
    slots = 0
    with suppress(pynvml.NVMLError):  # A driver without MIG may refuse the question.
        slots = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    for slot in range(slots):
        with suppress(pynvml.NVMLError):  # The slot is empty.
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            uuid = pynvml.nvmlDeviceGetUUID(device)
            total, _ = _memory(device)
            yield card._replace(uuid=uuid, name=_name(device), total=total, used=None)


def _name(handle: Any) -> str:
    try:
        return pynvml.nvmlDeviceGetName(handle)
    except (pynvml.NVMLError, UnicodeDecodeError):  # Under WSL 2, driver 555 garbles the name.
        return "GPU of unknown model"


def _memory(handle: Any) -> tuple[int | None, int | None]:
    """Return the total and the used memory, in bytes."""
    # Only version 2 leaves the driver's reserve out of `used`, but some drivers refuse it.
    for version in (pynvml.nvmlMemory_v2, None):
        with suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version)
            return memory.total, memory.used
    return None, None


def _is_named(card: GpuDevice, entry: str) -> bool:
    if not entry.startswith(("GPU-", "MIG-")):
        return entry == card.number
    return any(uuid.lower().startswith(entry.lower()) for uuid in (card.uuid, card.physical_uuid))


class GpuMemoryMonitor:
    """Tracks the rise in a GPU's used memory, since containers hide per-process usage."""

    def __init__(self, card: GpuDevice, exclusive: bool) -> None:
        self.exclusive = exclusive
        self.peak = 0
        """The largest rise, in bytes. It stays 0 on a shared GPU, where it may be anyone's."""
        self.fullest = 0.0
        """The largest share of the GPU's memory that was in use."""
        self._card = card
        self._next_sample_at = 0.0
        self._baseline = self._used()

    def sample(self) -> None:
        if time.monotonic() < self._next_sample_at:
            return
        if (used := self._used()) is not None:
            self._baseline = used if self._baseline is None else self._baseline
            self.fullest = max(self.fullest, used / self._card.total if self._card.total else 0)
            if self.exclusive:
                self.peak = max(self.peak, used - self._baseline)
        self._next_sample_at = time.monotonic() + 2

    def _used(self) -> int | None:
        return next((card.used for card in _all_devices() if card.uuid == self._card.uuid), None)
