"""Choosing an execution config for a machine and a model, and falling back when it fails."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from models.impala_cnn_torch import Impala, ImpalaOptions
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution import hardware
from procgen_kit.learning.execution.config import choose_execution, gpu_precision
from procgen_kit.learning.execution.hardware import choose_threads
from procgen_kit.learning.execution.kernels.library import load_library
from procgen_kit.learning.network import Network, clip_gradients
from procgen_kit.training.loop import train_batch

CPU = torch.device("cpu")
FRAMES = {"obs": torch.randint(256, (6, 8, 8, 3), generator=torch.Generator().manual_seed(0))}


def settings(**keys):
    return AlgorithmSettings(env_config={"env_name": "maze"}, **keys)


def small_model():
    torch.manual_seed(0)
    return Impala(
        Box(0, 255, (8, 8, 3), np.uint8), 15, ImpalaOptions(channels=(16,), hidden_size=8)
    )


def make_network(model, **keys):
    execution = choose_execution(settings(**{"precision": "fp32"} | keys), model, CPU)
    return Network(model, lambda columns: model(columns["obs"]), CPU, execution)


def learn(network, weight=1.0):
    network.backward(lambda c: {"total_loss": weight * network(c)[1]}, FRAMES)
    return torch.cat([w.grad.flatten() for w in network.model.parameters() if w.grad is not None])


def test_kernels_are_chosen_for_a_supported_model_unless_disabled():
    assert "fp32, the kit's CPU kernels" in str(choose_execution(settings(), small_model(), CPU))
    for keys in ({"cpu_kernels": False}, {"channels_last": False}, {"precision": "bf16"}):
        assert not choose_execution(settings(**keys), small_model(), CPU).cpu_kernels
    assert not choose_execution(settings(), nn.Conv2d(3, 32, 8), CPU).cpu_kernels


def test_bf16_is_chosen_only_where_the_cpu_has_it():
    in_hardware = bool({"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))
    assert (choose_execution(settings(), nn.Linear(1, 1), CPU).precision == "bf16") == in_hardware
    assert choose_execution(settings(precision="fp32"), nn.Linear(1, 1), CPU).precision == "fp32"


def test_gpu_precision_depends_on_compute_capability():
    p100, t4, a100, h100 = (6, 0), (7, 5), (8, 0), (9, 0)
    assert list(map(gpu_precision, (p100, t4, a100, h100))) == ["fp32", "fp16", "bf16", "bf16"]


def test_a_model_with_batch_norm_never_uses_micro_batches():
    assert make_network(nn.BatchNorm1d(4), micro_batch_size=8).execution.micro_batch_size is None
    assert make_network(nn.Linear(1, 1), micro_batch_size=8).execution.micro_batch_size == 8


def test_an_experiment_never_asks_for_more_than_the_machine_has():
    assert choose_threads(settings(num_cpus_for_main_process=8), cpus=2) == (2, 2)
    assert choose_threads(settings(num_cpus_for_main_process=3), cpus=4) == (3, 3)


def test_torch_gets_a_thread_per_core_and_the_engine_one_per_vcpu(build, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 3})  # As on a g4dn.xlarge.
    monkeypatch.setattr("evaluator.limits.capacity._core_id", lambda cpu: cpu % 2)
    monkeypatch.setattr(hardware, "_DEFAULT_THREADS", 2)
    run = build()
    assert (torch.get_num_threads(), run.envs.source._threads) == (2, 4)
    torch.set_num_threads(1)


@pytest.mark.parametrize("gcc", [None, "echo 'no omp.h' >&2; exit 1"])
def test_learning_falls_back_to_torch_without_a_working_compiler(
    gcc, tmp_path, monkeypatch, capsys
):
    expected = learn(make_network(small_model()))
    if gcc:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{gcc}")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PROCGEN_KIT_CACHE", str(tmp_path))
    load_library.cache_clear()
    torch.testing.assert_close(learn(make_network(small_model())), expected, rtol=1e-3, atol=1e-4)
    assert ("no omp.h" if gcc else "gcc is not installed") in capsys.readouterr().out


@pytest.mark.slow
def test_once_built_the_kernels_need_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("PROCGEN_KIT_CACHE", str(tmp_path))
    for _ in range(2):
        load_library.cache_clear()
        assert make_network(small_model()).execution.cpu_kernels
        monkeypatch.setenv("PATH", "")


def test_self_check_does_not_change_rngs_buffers_or_gradients():
    model = small_model()
    model.stages.extend([nn.BatchNorm2d(16), nn.Dropout(0.5)])
    outcomes = []
    for kernels in (True, False):
        network = make_network(copy.deepcopy(model), cpu_kernels=kernels)
        torch.manual_seed(1)
        outcomes.append([learn(network), *network.model.buffers(), torch.rand(1)])
        assert network.execution.cpu_kernels == kernels
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


class BypassesRecorder(nn.Module):
    """Reads its input without the recorder seeing the call, as a C extension would."""

    def forward(self, x):
        with torch._C.DisableTorchFunction():
            return x.detach() * 2


def test_a_model_that_the_kernels_get_wrong_is_run_without_them(capsys):
    model = small_model()
    model.stages.append(BypassesRecorder())
    expected = learn(make_network(copy.deepcopy(model), cpu_kernels=False))
    torch.testing.assert_close(learn(make_network(model)), expected)
    assert "differ from plain fp32" in capsys.readouterr().out


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def changed_after_use(layer, x):
    x = x * 2
    x += layer(x.relu()).sigmoid()
    return x


class WithAnotherHead(nn.Module):
    """Has an extra head whose output the self-check does not compare."""

    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.head = head
        self.first = nn.Conv2d(3, 16, 3, 1, 1)
        self.second = nn.Conv2d(16, 16, 3, 1, 1)
        self.register_buffer("scale", torch.tensor(255.0))

    def forward(self, frames):
        self.features = self.first(frames.permute(0, 3, 1, 2) / self.scale)
        out = self.second(self.features.relu()).mean((2, 3))
        self.extra = self.head(self.second, self.features).mean((1, 2, 3))
        return out, out[:, 0]


@pytest.mark.parametrize(
    ("head", "note"),
    [
        (lambda layer, x: layer(x), ""),
        (lambda layer, x: Reversal.apply(layer(x)), "autograd.Function"),
        (changed_after_use, "changed in place"),
    ],
)
def test_a_loss_may_use_other_heads_hooks_and_a_second_pass(head, note, capsys):
    def gradients(network):
        def loss(columns):
            values, extra = network(columns)[1], network.model.extra
            network.model.features.register_hook(lambda gradient: 3 * gradient)
            with torch.no_grad():
                target = network(columns)[0][:, 1]
            return {"total_loss": (values - target) ** 2 + extra}

        network.backward(loss, FRAMES)
        return [weight.grad for weight in network.model.parameters()]

    found, expected = (
        gradients(make_network(WithAnotherHead(head), cpu_kernels=k)) for k in (True, False)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    printed = capsys.readouterr().out
    assert note in printed and bool(printed) == bool(note)


@pytest.mark.slow
def test_the_baseline_keeps_the_kernels_on_black_frames(train):
    black, model = "config.env_config.use_backgrounds=false", "config.model.custom_model_config={}"
    run = train(black, model, "stop.timesteps_total=64")
    assert run.policy.network.execution.cpu_kernels


def test_a_loss_with_a_second_derivative_falls_back_to_torch(capsys):
    def penalised(network):
        def loss(columns):
            values, weight = network(columns)[1], network.model.stages[0].conv.weight
            (gradient,) = torch.autograd.grad(values.sum(), weight, create_graph=True)
            return {"total_loss": values + gradient.square().sum()}

        network.backward(loss, FRAMES)
        return network.model.stages[0].blocks[0].first.weight.grad

    expected = penalised(make_network(small_model(), cpu_kernels=False))
    torch.testing.assert_close(penalised(make_network(small_model())), expected)
    assert "second derivative" in capsys.readouterr().out


def test_flops_are_counted_as_if_there_were_no_kernels():
    def flops(network):
        with FlopCounterMode(display=False) as counter:
            learn(network)
        return counter.get_total_flops()

    assert (
        flops(make_network(small_model()))
        == flops(make_network(small_model(), cpu_kernels=False))
        > 0
    )


def test_loss_scaling_preserves_gradients_that_would_underflow_fp16():
    expected, found = (
        learn(make_network(small_model(), precision=p), 1e-8) for p in ("fp32", "fp16")
    )
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_a_gradient_that_overflows_fp16_is_dropped_until_the_scale_has_fallen():
    network, expected = (
        make_network(small_model(), precision="fp16"),
        learn(make_network(small_model()), 100),
    )
    first, *_, last = (learn(network, 100) for _ in range(12))
    assert not first.any()
    assert (last - expected).norm() < 0.02 * expected.norm()


def test_ppo_minibatch_loop_never_synchronises_with_the_device(build):
    """On a GPU, each of these operations would make the host wait."""
    waits, seen = {"_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select"}, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    run = build("config.precision=fp16")
    train_batch(run)
    policy = run.policy
    batch = policy.network.load(run.algorithm.sample())
    batch["advantages"] = batch["value_targets"] = batch["rewards"]
    with Watch():
        for minibatch in policy.network.minibatches(batch, 32, 1):
            policy.network.backward(policy.losses, minibatch)
            clip_gradients(policy.model, 0.5)
    assert "convolution_backward" in seen and not seen & waits
