"""With the CPU kernels on, any network and loss give torch's result, by falling back if need be."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from evaluator.documents.errors import Failure
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.execution.config import choose_execution
from procgen_kit.learning.execution.kernels import subgraph
from procgen_kit.learning.frames import normalise_frames
from procgen_kit.learning.network import Network

CPU = torch.device("cpu")


@torch.jit.script
def scripted(x):
    return x * x.sigmoid()


def without_gradients(function):
    return lambda conv, x, earlier: x + torch.no_grad()(lambda: function(conv(x)))()


FUSED = {
    "conv": lambda conv, x, earlier: conv(x),
    "relu": lambda conv, x, earlier: x.relu(),
    "conv, relu in place": lambda conv, x, earlier: conv(x).relu_(),
    "residual": lambda conv, x, earlier: x + conv(x.relu()),
    "skip": lambda conv, x, earlier: x + earlier if x.shape == earlier.shape else x,
    "shared weights": lambda conv, x, earlier: conv(conv(x).tanh()),
    "pool": lambda conv, x, earlier: functional.max_pool2d(conv(x), 3, 2, 1),
    "gate": lambda conv, x, earlier: x * conv(x).mean((2, 3), keepdim=True).sigmoid(),
    "detach": lambda conv, x, earlier: x + conv(x.detach()),
    "flip": lambda conv, x, earlier: conv(x.flip(2)),
    "target": without_gradients(torch.tanh),
}
UNSEEN = {
    "script": lambda conv, x, earlier: scripted(conv(x)),
    "script target": without_gradients(scripted),
    "Variable": lambda conv, x, earlier: x + torch.autograd.Variable(conv(x)),
    "Parameter": lambda conv, x, earlier: x + nn.Parameter(conv(x), requires_grad=False),
    "added in place": lambda conv, x, earlier: (y := x * 2).add_(conv(y.relu()).tanh()),
    "view": lambda conv, x, earlier: conv(x.contiguous()).view(len(x), -1).view(x.shape),
}
LAYERS = FUSED | UNSEEN


class RandomNetwork(nn.Module):
    """A trunk of `layers`, and a branch of `side` layers that reaches only the loss."""

    def __init__(self, layers, side):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.side, self.first = layers, side, nn.Conv2d(3, 16, 3, 1, 1)
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, 1, 1) for _ in range(len(layers + side)))

    def forward(self, frames):
        x = earlier = self.first(normalise_frames(frames))
        for i, (name, conv) in enumerate(zip([*self.layers, *self.side], self.convs, strict=True)):
            if i == len(self.layers):
                logits = x.mean((2, 3))
            x, earlier = LAYERS[name](conv, x, earlier), x
        self.side_output = x.square().mean((1, 2, 3))
        return logits, logits[:, 0]


def network_of(model, kernels):
    keys = {"precision": "fp32", "cpu_kernels": kernels, "channels_last": kernels}
    config = AlgorithmSettings(env_config={"env_name": "maze"}, micro_batch_size=4, **keys)
    return Network(model, lambda x: model(x["obs"]), CPU, choose_execution(config, model, CPU))


def learn(network, size=8):
    def loss(steps):
        return {"total_loss": network(steps)[0].square().sum(1) + network.model.side_output}

    frames = torch.randint(256, (6, size, size, 3), generator=torch.Generator().manual_seed(0))
    total = network.backward(loss, {"obs": frames.byte()})["total_loss"]
    return [total, *(w.grad for w in network.model.parameters() if w.grad is not None)]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= 0.01 * other.norm()


def compare(layers, side, size=8):
    model = RandomNetwork(layers, side)
    fast, plain = (network_of(copy.deepcopy(model), kernels) for kernels in (True, False))
    for _ in range(2):
        assert_same(learn(fast, size), learn(plain, size))
    return fast.execution


def layers(names, most):
    return st.lists(st.sampled_from(list(names)), min_size=1, max_size=most)


@given(layers(FUSED, 6), layers(FUSED, 2), st.integers(1, 13))
@settings(max_examples=60)
def test_a_random_network_of_common_layers_matches_torch_on_the_kernels(trunk, side, size):
    assert compare(trunk, side, size).cpu_kernels


@given(layers(LAYERS, 4), layers(LAYERS, 2))
def test_a_random_network_matches_torch_whatever_it_bypasses(trunk, side):
    compare(trunk, side)


@pytest.mark.parametrize("layer", UNSEEN)
def test_a_layer_that_the_kernels_cannot_run_and_only_the_loss_reads_is_noted(layer, capsys):
    assert not compare(["conv"], [layer]).cpu_kernels
    assert "Note: switching" in capsys.readouterr().out


def test_a_placeholder_that_is_first_read_late_in_training_is_caught():
    model = RandomNetwork(["conv"], ["target"])
    fast, plain = (network_of(copy.deepcopy(model), kernels) for kernels in (True, False))
    learn(fast)
    assert fast.execution.cpu_kernels
    fast.model.side = plain.model.side = ["script target"]
    assert_same(learn(fast), learn(plain))


def test_one_wrong_bias_gradient_is_caught(monkeypatch, capsys):
    """The fault is planted, in a gradient that is under 2% of the norm of them all."""
    real = subgraph.FusedSubgraph.backward

    def loses_biases(ctx, *gradients):
        return tuple(0 * x if x is not None and x.dim() == 1 else x for x in real(ctx, *gradients))

    monkeypatch.setattr(subgraph.FusedSubgraph, "backward", loses_biases)
    network = network_of(model := RandomNetwork([], ["relu"]), kernels=True)
    model.first.register_forward_pre_hook(lambda _, inputs: 100 * inputs[0])
    assert learn(network)[-1].any()
    assert "the gradient of first.bias differs" in capsys.readouterr().out


@pytest.mark.parametrize("broadcast", [True, False])
def test_a_square_loss_term_is_refused_only_if_it_comes_from_broadcasting(broadcast):
    network = network_of(RandomNetwork([], ["relu"]), kernels=False)

    def loss(steps):
        logits, values = network(steps)
        return {"total_loss": values[:, None] - (values if broadcast else logits[:, :4])}

    batch = {"obs": torch.ones(4, 2, 2, 3, dtype=torch.uint8)}
    if broadcast:
        with pytest.raises(Failure, match=r"'total_loss' is \[B, B\]"):
            network.backward(loss, batch)
    else:
        assert network.backward(loss, batch)["total_loss"] == loss(batch)["total_loss"].mean()
