"""The GPU path: on a real GPU if there is one, as under `benchmarks/gpu.sh`, or else emulated."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from models.impala_cnn_torch import Impala, ImpalaOptions
from procgen_kit.learning.execution.config import ExecutionConfig
from procgen_kit.learning.execution.gpu_check import check_gpus
from procgen_kit.learning.network import Network, clip_gradients
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.training.loop import train_batch

ON_GPU = ["config.num_gpus=1", "config.precision=auto"]


@pytest.fixture(autouse=True)
def _gpu(request):
    if not check_gpus("torch").usable:
        request.getfixturevalue("emulated_gpu")


def network_on(device, model, **execution):
    model = copy.deepcopy(model).to(device)
    return Network(
        model, lambda c: model(c["obs"]), torch.device(device), ExecutionConfig(**execution)
    )


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Impala(Box(0, 255, (64, 64, 3), np.uint8), 15, ImpalaOptions())


def frames(count):
    return {"obs": torch.randint(256, (count, 64, 64, 3), dtype=torch.uint8).numpy()}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.05), ("fp16", 0.1), ("bf16", 0.2)])
def test_the_gradient_is_the_cpus(model, precision, tolerance):
    batch = frames(16)

    def gradient(network):
        def loss(columns):
            logits, values = network(columns)
            return {"total_loss": (logits.logsumexp(-1) + values) / 100}

        network.backward(loss, network.load(batch))
        return torch.cat([w.grad.flatten().cpu() for w in network.model.parameters()])

    expected = gradient(network_on("cpu", model))
    found = gradient(network_on("cuda", model, precision=precision))
    assert (found - expected).norm() < tolerance * expected.norm()


def test_a_graph_follows_new_frames_and_weights_and_other_sizes_go_around_it(model):
    plain = network_on("cuda", model, precision="fp16")
    graphed = network_on("cuda", model, precision="fp16", cuda_graphs=True)
    for batch in map(frames, (8, 8, 5, 8)):
        torch.testing.assert_close(graphed.act(batch), plain.act(batch), rtol=0.02, atol=0.01)
        for network in (plain, graphed):
            network.model.value_head.bias.data.add_(1)
    assert graphed.execution.cuda_graphs


def test_acting_follows_the_weights_and_leaves_them_in_fp32(model):
    network, batch = network_on("cuda", model, precision="fp16"), frames(4)
    with torch.inference_mode():  # A user's policy may act in this mode, and evaluate outside it.
        network.act(batch)
    for _ in range(2):
        with_autocast_alone = [each.detach().cpu() for each in network(network.load(batch))]
        torch.testing.assert_close(network.act(batch), with_autocast_alone, rtol=2e-3, atol=1e-4)
        network.model.hidden.weight.data.mul_(-2)
    assert {weight.dtype for weight in network.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_minibatch_loop_never_waits_for_the_gpu(build, precision):
    algorithm = build(*ON_GPU, f"config.precision={precision}")
    train_batch(algorithm)
    policy = algorithm.policy
    batch = policy.network.load(algorithm.algorithm.sample())
    assert (batch["obs"].dtype, batch["obs"].is_cuda) == (torch.uint8, True)
    batch["advantages"] = batch["value_targets"] = batch["rewards"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for minibatch in policy.network.minibatches(batch, 32, 2):
            policy.network.backward(policy.losses, minibatch)
            clip_gradients(policy.model, 0.5)
            policy.model_optimizer.parts[0].step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["cuda_graphs=true", "overlap_sampling=true", "num_env_runners=2"])
def test_it_trains_and_resumes_without_falling_back(train, capsys, key):
    train(*ON_GPU, f"config.{key}")
    resumed = train("stop.timesteps_total=512", resume=True)
    assert read_metrics(resumed.spec.run.path)[-1]["timesteps_total"] == 512
    printed = capsys.readouterr().out
    assert "Network: cuda" in printed and "Note:" not in printed
