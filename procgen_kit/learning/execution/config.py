"""Choose how a network is run on this machine. docs/tuning.md describes the choices."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution.kernels.compiling import NoKernels, compiled
from procgen_kit.learning.execution.kernels.deferring import covers

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FRAMES_PER_THREAD = {False: 64, True: 128}  # In a micro-batch, without and with the kernels.
_FIRST_WITH_BF16 = 8, 0  # Ampere. torch will emulate it on a T4, off the tensor cores.


@dataclass(frozen=True)
class ExecutionConfig:
    precision: str = "fp32"
    micro_batch_size: int | None = None
    """None runs each minibatch whole."""
    channels_last: bool = True
    cpu_kernels: bool = False
    cuda_graphs: bool = False
    fallback: "ExecutionConfig | None" = None
    """If there is one, this tuning is checked against plain fp32, and gives way if it fails."""

    def __str__(self) -> str:
        size = self.micro_batch_size
        used = {
            self.precision: True,
            "the kit's CPU kernels": self.cpu_kernels,
            "CUDA graphs": self.cuda_graphs,
            "channels-last": self.channels_last,
            f"micro-batches of {size}" if size else "whole minibatches": True,
        }
        return ", ".join(name for name, on in used.items() if on)


def choose_execution(
    settings: AlgorithmSettings, model: nn.Module, device: torch.device
) -> ExecutionConfig:
    def size(kernels: bool) -> int | None:
        if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
            return None  # Its statistics are the whole minibatch's: a split would change them.
        if settings.micro_batch_size != "auto":
            return settings.micro_batch_size
        return _FRAMES_PER_THREAD[kernels] * torch.get_num_threads() if on_cpu else None

    on_cpu, auto = device.type == "cpu", settings.precision == "auto"
    precision = fastest_precision(device) if auto else settings.precision
    usual = ExecutionConfig(precision, size(False), settings.channels_last)
    if not on_cpu:
        usual = replace(usual, cuda_graphs=settings.cuda_graphs)
        return replace(usual, fallback=replace(usual, precision="fp32") if auto else None)
    if settings.precision in ("auto", "fp32") and _suits_kernels(settings, model):
        return ExecutionConfig("fp32", size(True), cpu_kernels=True, fallback=usual)
    return usual


def fastest_precision(device: torch.device) -> str:
    """Of those that the hardware has. torch will emulate the others, more slowly than fp32."""
    if device.type == "cuda":
        return gpu_precision(torch.cuda.get_device_capability(device))
    has = torch.cpu.get_capabilities()
    return "bf16" if has.get("avx512_bf16") or has.get("amx_bf16") else "fp32"


def gpu_precision(capability: tuple[int, int]) -> str:
    has_tensor_cores = capability >= (7, 0)
    return "bf16" if capability >= _FIRST_WITH_BF16 else "fp16" if has_tensor_cores else "fp32"


def _suits_kernels(settings: AlgorithmSettings, model: nn.Module) -> bool:
    wanted = settings.cpu_kernels and settings.channels_last
    if not (wanted and any(w.dim() == 4 and covers(w) for w in model.parameters())):
        return False
    try:
        compiled()
    except NoKernels as why:
        print(f"Note: going on without the kit's CPU kernels, at a cost in speed: {why}.")
        return False
    return True
