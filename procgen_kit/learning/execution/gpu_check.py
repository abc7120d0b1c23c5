"""Decide whether this process trains on a GPU, by asking the framework that would run there."""

import re
import warnings
from typing import NamedTuple

import torch

from evaluator.limits.gpu import GpuDevice, compute_capability, driver_version, list_gpus
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution.executor import first_line
from procgen_kit.notes import note_once

# PyTorch's builds, in order of preference: the oldest driver, and the compute capabilities.
_BUILDS = {"cu130": (580, 7.5, 12.9), "cu126": (525, 5.0, 9.9), "cu129": (525, 7.5, 12.9)}
_OLDEST_DRIVER = min(driver for driver, _, _ in _BUILDS.values())


class GpuStatus(NamedTuple):
    usable: int
    """The number of GPUs that the framework can use."""
    problem: str | None = None
    """If there is a GPU that it cannot use: the reason, and the fix."""


def choose_gpu_share(settings: AlgorithmSettings) -> float:
    """Return the share of a GPU that this process uses. Print a note if a GPU is unusable."""
    if settings.num_gpus == 0:
        return 0
    status = check_gpus(settings.framework)
    if status.problem:
        note_once(f"running on the CPU, because {status.problem}")
    elif not status.usable and settings.num_gpus != "auto":
        note_once("num_gpus has no effect, because this process has no GPU.")
    return wanted_gpu_share(settings) if status.usable else 0


def wanted_gpu_share(settings: AlgorithmSettings) -> float:
    return 1 if settings.num_gpus == "auto" else settings.num_gpus


def check_gpus(framework: str) -> GpuStatus:
    """Try the GPU. With torch, this starts CUDA in this process, which a fork cannot then use."""
    return _check_tensorflow() if framework == "tf2" else _check_torch()


def _check_torch() -> GpuStatus:
    reason = None
    with warnings.catch_warnings(record=True) as caught:  # An old driver is only a warning.
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():  # True even if this build has no kernels for the GPU.
                _run_kernel()
                return GpuStatus(torch.cuda.device_count())
        except RuntimeError as error:
            reason = first_line(error)
    cards = list_gpus()
    if reason is None:
        if not cards:
            return GpuStatus(0)
        reason = first_line(Warning(caught[0].message)) if caught else "it finds no CUDA device"
    card = cards[0] if cards else None
    problem = f"torch {torch.__version__} cannot use the {card.name if card else 'GPU'} ({reason})."
    problem += f" {_torch_fix(card)}"
    if len(cards) > 1:
        problem += " Or choose another GPU with CUDA_VISIBLE_DEVICES."
    return GpuStatus(0, problem)


def _run_kernel() -> None:
    """Run a kernel. Check the build's architectures first: a failed launch holds GPU memory."""
    major, minor = torch.cuda.get_device_capability()
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs within one major version. PTX (compute) runs on any later GPU.
    if builds and not any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in builds
    ):
        raise RuntimeError(f"it has no kernels for compute capability {major}.{minor}")
    torch.ones(1, device="cuda").add(1).item()


def _torch_fix(card: GpuDevice | None) -> str:
    driver, capability = (driver_version(), compute_capability(card)) if card else (None, None)
    if driver and driver < _OLDEST_DRIVER:
        return f"NVIDIA's driver is version {int(driver)}. Update it to {_OLDEST_DRIVER} or later."
    if not (driver and capability):
        return "See docs/gpu.md for the driver and the build of torch that each GPU needs."
    suitable = [
        name
        for name, (oldest_driver, lowest, highest) in _BUILDS.items()
        if driver >= oldest_driver and lowest <= capability <= highest
    ]
    if not suitable:
        return f"No build of this torch has kernels for its compute capability, {capability}."
    if f"cu{torch.version.cuda}".replace(".", "") in suitable:
        return (
            "This build of torch suits it. Check that no other program has filled the GPU, and "
            "that a container or WSL 2 passes on the driver's libcuda.so."
        )
    index = f"--extra-index-url https://download.pytorch.org/whl/{suitable[0]}"
    pin = f"torch=={torch.__version__.partition('+')[0]}+{suitable[0]}"
    return f"With driver {int(driver)}, add two lines to requirements.txt: `{index}` and `{pin}`."


def _check_tensorflow() -> GpuStatus:
    import tensorflow as tf

    if usable := len(tf.config.get_visible_devices("GPU")):
        return GpuStatus(usable)
    if not (list_gpus() or torch.cuda.is_available()):
        return GpuStatus(0)
    return GpuStatus(
        0,
        "TensorFlow cannot use the GPU. Its CUDA 12 libraries cannot share an environment with "
        "torch's CUDA libraries: docs/gpu.md has the lines to put in requirements.txt.",
    )
