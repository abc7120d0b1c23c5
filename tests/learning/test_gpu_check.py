"""A process uses a GPU only if its framework can run there, and otherwise says what to install."""

import pytest
import torch

from procgen_kit.learning.execution.gpu_check import check_gpus


@pytest.mark.parametrize(
    ("driver", "capability", "build", "advice"),
    [
        ("580.65.06", 7.0, "13.0", "torch==2.13.0+cu126"),  # A V100.
        ("535.104.05", 7.5, "13.0", "whl/cu126"),
        ("575.51", 12.0, "13.0", "+cu129"),
        ("590.1", 8.9, None, "+cu130"),  # torch's CPU build.
        ("470.256.02", None, "13.0", "Update it to 525 or later"),
        ("535.1", 3.7, "13.0", "No build of this torch has kernels"),
        ("580.65.06", 7.5, "13.0", "no other program has filled the GPU"),
        (None, None, "13.0", "See docs/gpu.md"),
    ],
)
def test_the_advice_fits_the_driver_and_the_gpu(
    nvml, emulated_gpu, monkeypatch, driver, capability, build, advice
):
    nvml({"driver_version": driver, "compute_cap": capability})
    monkeypatch.setattr("torch.version.cuda", build)
    emulated_gpu.has_kernels = False
    usable, problem = check_gpus("torch")
    assert usable == 0 and advice in problem


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), 0), ((8, 9), 1), ((10, 0), 0)])
def test_a_gpu_that_the_build_leaves_out_is_not_touched(emulated_gpu, capability, usable):
    """The judge takes any GPU memory in use to mean that the agent trained there."""
    emulated_gpu.capability = capability
    assert check_gpus("torch").usable == usable == emulated_gpu.initialised


@pytest.mark.parametrize("num_gpus", ["auto", 1])
def test_a_gpu_with_no_kernels_is_left_alone_with_a_note(
    train, emulated_gpu, monkeypatch, capsys, num_gpus
):
    emulated_gpu.has_kernels = False
    # The optimiser must not call this check, which starts CUDA.
    monkeypatch.delattr(torch.optim.Optimizer, "_accelerator_graph_capture_health_check")
    assert train(f"config.num_gpus={num_gpus}", "stop.timesteps_total=64").counters.steps == 64
    printed = capsys.readouterr().out
    assert "Note: running on the CPU, because torch" in printed and "Network: cpu" in printed


@pytest.mark.parametrize(("num_gpus", "noted"), [("auto", False), (0, False), (0.5, True)])
def test_with_no_gpu_only_a_request_for_one_gets_a_note(
    build, emulated_gpu, monkeypatch, capsys, num_gpus, noted
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert build(f"config.num_gpus={num_gpus}").policy.device.type == "cpu"
    assert ("Note:" in capsys.readouterr().out) == noted
