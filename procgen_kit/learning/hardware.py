"""Choose how a network is run on this machine."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch
from torch import nn

from procgen_kit.experiment.settings import AlgorithmSettings

# Each thread's share of a micro-batch. docs/performance.md has the measurements.
_FRAMES_PER_THREAD = 64
_DEFAULT_THREADS = torch.get_num_threads()  # One a core, unless OMP_NUM_THREADS says otherwise.
_MOST_THREADS = 16  # With more, the baseline's 64 envs leave each too little to do.


@dataclass(frozen=True)
class Tuning:
    bf16: bool = False
    micro_batch_size: int | None = None
    """None runs each minibatch whole."""
    channels_last: bool = True

    def __str__(self) -> str:
        size = self.micro_batch_size
        parts = ["bf16" if self.bf16 else "fp32"] + ["channels-last"] * self.channels_last
        return ", ".join([*parts, f"micro-batches of {size}" if size else "whole minibatches"])


def choose_tuning(settings: AlgorithmSettings, model: nn.Module, device: torch.device) -> Tuning:
    on_cpu = device.type == "cpu"
    bf16 = settings.precision == "bf16" or (
        settings.precision == "auto" and on_cpu and cpu_has_bf16()
    )
    size: int | None
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        size = None  # Its statistics are the whole minibatch's: splitting would change the update.
    elif settings.micro_batch_size == "auto":
        size = _FRAMES_PER_THREAD * torch.get_num_threads() if on_cpu else None
    else:
        size = settings.micro_batch_size
    return Tuning(bf16, size, settings.channels_last)


def cpu_has_bf16() -> bool:
    """In hardware, that is. torch will emulate bf16 elsewhere, at half the speed of fp32."""
    has = torch.cpu.get_capabilities()
    return bool(has.get("avx512_bf16") or has.get("amx_bf16"))


def local_hardware() -> tuple[int, int]:
    """How many CPUs and GPUs this process may use."""
    return len(
        os.sched_getaffinity(0)
    ), torch.cuda.device_count() if torch.cuda.is_available() else 0


def resources(settings: AlgorithmSettings, cpus: int, gpus: int) -> tuple[int, float]:
    """The threads and the share of a GPU to use: never more than `cpus` and `gpus`."""
    threads, share = settings.num_cpus_for_main_process, settings.num_gpus
    if threads == "auto":
        threads = min(_DEFAULT_THREADS, _MOST_THREADS)
    return max(1, min(threads, cpus)), min(1 if share == "auto" else share, gpus)


def prepare_process(threads: int, steady_shapes: bool = True) -> None:
    """Set this process up for running networks."""
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = steady_shapes  # It tunes anew for each batch size.
    if platform.libc_ver()[0] == "glibc":
        # glibc hands large blocks back to the kernel when they are freed, and each pass then
        # faults the same pages in again. These two settings make it keep them.
        m_trim_threshold, m_mmap_threshold = -1, -3
        for option in (m_trim_threshold, m_mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)
