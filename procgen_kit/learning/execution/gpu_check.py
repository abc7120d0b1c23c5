"""Decide whether this process trains on a GPU, by asking the framework that would run there."""

import warnings
from typing import NamedTuple

import torch

from evaluator.limits.gpu import GpuDevice, driver_and_capability, list_gpus
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution.executor import first_line
from procgen_kit.streams import note_once

# PyTorch's builds, in order of preference: the oldest driver, and the compute capabilities.
_BUILDS = {"cu130": (580, 7.5, 12.9), "cu126": (525, 5.0, 9.9), "cu129": (525, 7.5, 12.9)}
_TORCH_VERSION = torch.__version__.partition("+")[0]


class GpuStatus(NamedTuple):
    usable: int
    """The number of GPUs that the framework can use."""
    problem: str | None = None
    """If there is a GPU that it cannot use: the reason, and the fix."""


def choose_gpu_share(settings: AlgorithmSettings) -> float:
    """Return the share of a GPU that this process uses. Print a note if it has to do without."""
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
    with warnings.catch_warnings(record=True) as caught:  # An old driver is only a warning.
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():  # True even if this build has no kernels for the GPU.
                torch.ones(1, device="cuda").add(1).item()
                return GpuStatus(torch.cuda.device_count())
        except RuntimeError as error:
            reason = first_line(error)
        else:
            if not list_gpus():
                return GpuStatus(0)
            reason = first_line(Warning(caught[0].message)) if caught else "it finds no CUDA device"
    card = next(iter(list_gpus()), None)
    problem = f"torch {torch.__version__} cannot use the {card.name if card else 'GPU'} ({reason})."
    return GpuStatus(0, f"{problem} {_torch_fix(card)}")


def _torch_fix(card: GpuDevice | None) -> str:
    if not (found := card and driver_and_capability(card)):
        return "See docs/gpu.md for the driver and the build of torch that each GPU needs."
    driver, capability = found
    with_kernels = {
        name: oldest_driver
        for name, (oldest_driver, lowest, highest) in _BUILDS.items()
        if lowest <= capability <= highest
    }
    if not with_kernels:
        return f"No build of this torch has kernels for its compute capability, {capability}."
    suitable = [name for name, oldest_driver in with_kernels.items() if driver >= oldest_driver]
    if not suitable:
        oldest = min(with_kernels.values())
        return f"NVIDIA's driver is version {driver}. Update it to {oldest} or later."
    if f"cu{torch.version.cuda}".replace(".", "") in suitable:
        return "This build of torch suits it, so check that no other program has filled the GPU."
    return f"With driver {driver}, add these two lines to requirements.txt: {_lines(suitable[0])}."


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


def _lines(build: str) -> str:
    index = f"--extra-index-url https://download.pytorch.org/whl/{build}"
    return f"`{index}` and `torch=={_TORCH_VERSION}+{build}`"
