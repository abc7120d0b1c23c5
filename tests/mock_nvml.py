"""A Python mock of the driver's libnvidia-ml.so, beneath the real `pynvml`.

The `nvml` fixture copies this file to `sitecustomize.py`, so that child processes get the mock too.
"""

import ctypes
import json
import os
import subprocess
from pathlib import Path

import pynvml
from pynvml import NVMLError

MIB = 2**20
RESERVED_MIB = 400
MIG_SLOTS = 7


class MockLibrary:
    """Each method returns NVML's status or raises it. A value of None is "not supported"."""

    def __init__(self, file):
        self._file = file
        self._users = 0

    def _cards(self):
        if not self._users:
            raise NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        return json.loads(self._file.read_text())

    def _get(self, handle, key):
        """A handle's address is 100 × (the GPU's index + 1), plus 1 + the slot of a MIG device."""
        index, slot = divmod(_address(handle), 100)
        card = self._cards()[index - 1]
        if (value := (card["mig"][slot - 1] if slot else card).get(key)) is None:
            raise NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value

    def nvmlInitWithFlags(self, flags):
        self._users += 1
        return 0

    def nvmlShutdown(self):
        self._users -= 1
        return 0

    def nvmlSystemGetDriverVersion(self, text, size):
        if (version := self._cards()[0]["driver_version"]) is None:
            return pynvml.NVML_ERROR_UNKNOWN
        text.value = version.encode()
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        return _fill(count, value=len(self._cards()))

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        if self._cards()[index.value].get("lost"):
            return pynvml.NVML_ERROR_GPU_IS_LOST
        return _point(handle, 100 * (index.value + 1))

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        return _fill(count, value=MIG_SLOTS if self._get(handle, "mig") else 0)

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, slot, mig_handle):
        if not dict(enumerate(self._get(handle, "mig"))).get(slot.value):
            return pynvml.NVML_ERROR_NOT_FOUND
        return _point(mig_handle, _address(handle) + 1 + slot.value)

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = self._get(handle, "uuid").encode()
        return 0

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = self._get(handle, "name").encode("latin-1")
        return 0

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        first, second = divmod(round(10 * self._get(handle, "compute_cap")), 10)
        _fill(major, value=first)
        return _fill(minor, value=second)

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        used = self._get(handle, "memory.used") + RESERVED_MIB
        return _fill(memory, total=self._get(handle, "memory.total") * MIB, used=used * MIB)

    def nvmlDeviceGetMemoryInfo_v2(self, handle, memory):
        if memory._obj.version != pynvml.nvmlMemory_v2 or self._cards()[0].get("no_memory_v2"):
            return pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        used = self._get(handle, "memory.used")
        return _fill(memory, total=self._get(handle, "memory.total") * MIB, used=used * MIB)


def _address(handle):
    return ctypes.cast(handle, ctypes.c_void_p).value


def _point(reference, address):
    ctypes.c_void_p.from_buffer(reference._obj).value = address
    return pynvml.NVML_SUCCESS


def _fill(reference, **fields):
    for name, value in fields.items():
        setattr(reference._obj, name, value)
    return pynvml.NVML_SUCCESS


def install(folder, patch=setattr):
    """Use the GPUs in `folder`/gpus.json, here and in each process that this one starts."""
    start = subprocess.Popen.__init__

    def start_with_mock(self, *arguments, env=None, **options):
        """The judge gives its processes a PYTHONPATH of their own, so add the mock to each."""
        env = dict(os.environ if env is None else env)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(folder)]))
        start(self, *arguments, env=env, **options)

    patch(subprocess.Popen, "__init__", start_with_mock)
    patch(pynvml, "nvmlLib", MockLibrary(folder / "gpus.json"))
    patch(pynvml, "_nvmlGetFunctionPointer_cache", {})


if __name__ == "sitecustomize":
    install(Path(__file__).parent)
