import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from models.impala_cnn_torch import Impala, ImpalaOptions, Stage
from procgen_kit.learning.execution.config import ExecutionConfig
from procgen_kit.learning.network import Network

CPU = torch.device("cpu")


def network_for(model, execution):
    return Network(model, lambda columns: model(columns["obs"]), CPU, execution)


def gradient(model):
    return torch.cat([weight.grad.reshape(-1) for weight in model.parameters()])


@pytest.mark.parametrize(
    ("execution", "tolerance"),
    [
        (ExecutionConfig(micro_batch_size=1), 1e-5),
        (ExecutionConfig(micro_batch_size=7), 1e-5),  # The last micro-batch is smaller.
        (ExecutionConfig(micro_batch_size=99, channels_last=False), 1e-5),
        (ExecutionConfig(micro_batch_size=7, cpu_kernels=True), 1e-4),
        (ExecutionConfig("bf16", micro_batch_size=7), 0.1),
    ],
)
def test_every_execution_config_gives_the_plain_fp32_gradient(execution, tolerance):
    torch.manual_seed(0)
    plain = Impala(
        Box(0, 255, (16, 16, 3), np.uint8), 15, ImpalaOptions(channels=(16, 8), hidden_size=16)
    )
    optimised = copy.deepcopy(plain)
    frames, targets = torch.randint(256, (24, 16, 16, 3), dtype=torch.uint8), torch.rand(24) + 1
    logits, values = plain(frames)
    expected = ((values - targets) ** 2 + logits.logsumexp(-1)).mean()
    expected.backward()

    network = network_for(optimised, execution)

    def loss(columns):
        logits, values = network(columns)
        return {"total_loss": (values - columns["targets"]) ** 2 + logits.logsumexp(-1)}

    for _ in range(2):  # Gradients must not accumulate across minibatches.
        means = network.backward(loss, network.load({"obs": frames, "targets": targets}))
    assert means["total_loss"].item() == pytest.approx(expected.item(), rel=tolerance)
    assert (gradient(optimised) - gradient(plain)).norm() < tolerance * gradient(plain).norm()


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_epoch_sees_every_row_once(shuffle):
    torch.manual_seed(0)
    batch = {"row": torch.arange(50), "obs": {"twice": 2 * torch.arange(50)}}
    found = list(network_for(nn.Identity(), ExecutionConfig()).minibatches(batch, 16, 2, shuffle))
    first, second = torch.cat([each["row"] for each in found]).view(2, 50).tolist()
    assert [len(each["row"]) for each in found] == [13, 13, 12, 12] * 2
    assert sorted(first) == sorted(second) == list(range(50)) != first
    assert (first != second) == shuffle
    assert all(torch.equal(each["obs"]["twice"], 2 * each["row"]) for each in found)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, x):
        out = self.layers(x)
        return out, out[:, 0]


def test_acting_is_in_evaluation_mode_and_learning_is_not():
    network = network_for(Noisy(), ExecutionConfig())
    rows = np.random.default_rng(0).random((8, 4), "f")
    network.backward(lambda c: {"total_loss": network(c)[1]}, network.load({"obs": rows}))
    assert network.model.layers[1].num_batches_tracked == 1
    among_others, alone = network.act({"obs": rows})[0][:1], network.act({"obs": rows[:1]})[0]
    torch.testing.assert_close(among_others, alone)


def test_baseline_parameter_count_and_initialisation():
    torch.manual_seed(0)
    model = Impala(Box(0, 255, (64, 64, 3), np.uint8), 15, ImpalaOptions())
    assert sum(weight.numel() for weight in model.parameters()) == 626_256
    assert not any(p.any() for name, p in model.named_parameters() if "bias" in name)
    glorot_bound = (6 / (2048 + 256)) ** 0.5
    assert model.hidden.weight.abs().max().item() == pytest.approx(glorot_bound, rel=1e-3)
    head = model.policy_head.weight / 0.01
    torch.testing.assert_close(head @ head.T, torch.eye(15), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("side", "padding"), [(8, (0, 1)), (7, (1, 1))])
def test_pooling_pads_as_tensorflow_does(side, padding):
    stage, x = Stage(1, 1, ImpalaOptions(), blocks=2), torch.randn(1, 1, side, side)
    stage.conv, stage.blocks = nn.Identity(), nn.Identity()
    padded = nn.functional.pad(x, padding * 2, value=-torch.inf)
    assert torch.equal(stage(x), nn.functional.max_pool2d(padded, 3, 2))
