"""Choose how a network is run on this machine. docs/tuning.md describes the choices."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution.kernels.library import KernelError, load_library
from procgen_kit.learning.execution.kernels.recorder import supports_weight
from procgen_kit.learning.objective import overrides
from procgen_kit.notes import note

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FRAMES_PER_THREAD = {False: 64, True: 128}  # Per micro-batch, without and with the CPU kernels.
_MIN_BF16_CAPABILITY = 8, 0  # Ampere. On a T4, torch emulates bf16 without tensor cores.


@dataclass(frozen=True)
class ExecutionConfig:
    precision: str = "fp32"
    micro_batch_size: int | None = None
    """If None, minibatches are not split."""
    channels_last: bool = True
    cpu_kernels: bool = False
    cuda_graphs: bool = False
    fallback: "ExecutionConfig | None" = None
    """If set, this config is checked against plain fp32, and replaced by `fallback` on failure."""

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
    def micro_size(kernels: bool) -> int | None:
        if unsplittable:
            return None
        if settings.micro_batch_size != "auto":
            return settings.micro_batch_size
        return _FRAMES_PER_THREAD[kernels] * torch.get_num_threads() if on_cpu else None

    unsplittable = _needs_whole_minibatches(model)
    if unsplittable and isinstance(settings.micro_batch_size, int):
        note(
            f"micro_batch_size has no effect, because the model's {unsplittable} needs "
            "whole minibatches. To use less memory, lower minibatch_size."
        )
    on_cpu, auto = device.type == "cpu", settings.precision == "auto"
    precision = fastest_precision(device) if auto else settings.precision
    if auto and overrides(model, "custom_loss"):  # It runs outside autocast, on stored tensors.
        precision = "fp32"
    plain = ExecutionConfig(precision, micro_size(False), settings.channels_last)
    if not on_cpu:
        plain = replace(plain, cuda_graphs=settings.cuda_graphs)
        return replace(plain, fallback=replace(plain, precision="fp32") if auto else None)
    if settings.precision in ("auto", "fp32") and _can_use_kernels(settings, model):
        return ExecutionConfig("fp32", micro_size(True), cpu_kernels=True, fallback=plain)
    return plain


def _needs_whole_minibatches(model: nn.Module) -> str | None:
    """Name the part of `model`, if any, that relates the rows of a minibatch to each other."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return "batch norm"
    return "custom_loss" if overrides(model, "custom_loss") else None


def fastest_precision(device: torch.device) -> str:
    """Return the fastest precision with hardware support. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return gpu_precision(torch.cuda.get_device_capability(device))
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def gpu_precision(capability: tuple[int, int]) -> str:
    has_tensor_cores = capability >= (7, 0)
    return "bf16" if capability >= _MIN_BF16_CAPABILITY else "fp16" if has_tensor_cores else "fp32"


def _can_use_kernels(settings: AlgorithmSettings, model: nn.Module) -> bool:
    wanted = settings.cpu_kernels and settings.channels_last
    if not (wanted and any(w.dim() == 4 and supports_weight(w) for w in model.parameters())):
        return False
    try:
        load_library()
    except KernelError as why:
        note(f"running more slowly, without the kit's CPU kernels: {why}.")
        return False
    return True
