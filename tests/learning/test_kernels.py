"""The CPU kernels against torch itself, on the baseline and on what users' models do."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from models.impala_cnn_torch import Impala, ImpalaOptions
from procgen_kit.learning.execution.kernels.compiling import compiled
from procgen_kit.learning.execution.kernels.deferring import Deferring


def pictures(*shape, learn=False):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_(learn)


def convolution(inputs, outputs, **options):
    layer = nn.Conv2d(inputs, outputs, 3, **{"padding": 1} | options)
    return layer.to(memory_format=torch.channels_last)


def operations(output):
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if node := waiting.pop():
            found.add(node.name())
            waiting += [following for following, _ in node.next_functions]
    return found


def agree(run, leaves, tolerance=1e-4, flags=""):
    """Outputs and each leaf's gradient, by norm. Returns what autograd recorded meanwhile."""
    with Deferring(compiled(flags), poison=True):
        found = run()
    with torch.no_grad(), Deferring(compiled(flags), poison=True):
        acted = run()
    recorded, expected, leaves = operations(found), run(), list(leaves)
    mixture = torch.randn_like(expected)
    pairs = zip(*(torch.autograd.grad(y, leaves, mixture) for y in (found, expected)), strict=True)
    for one, other in [(found, expected), (acted, expected), *pairs]:
        assert (one - other).norm() <= tolerance * other.norm()
    return recorded


@pytest.fixture(autouse=True)
def seeded_on_three_threads():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "flags", ["", *(pytest.param(f, marks=pytest.mark.slow) for f in ("-mno-avx512f", "-mno-avx"))]
)
def test_the_baselines_every_gradient_is_plain_fp32s_to_half_a_percent(flags):
    """Rounding is near 1e-5. The rest is the rare ReLU or maximum that it tips the other way."""
    model = Impala(Box(0, 255, (64, 64, 3), np.uint8), 15, ImpalaOptions()).to(
        memory_format=torch.channels_last
    )
    frames = torch.randint(256, (19, 64, 64, 3), dtype=torch.uint8)
    recorded = agree(lambda: torch.column_stack(model(frames)), model.parameters(), 5e-3, flags)
    assert "FillBackward" in recorded
    assert not any("Convolution" in name or "Pool" in name for name in recorded)


@given(
    frames=st.integers(1, 11),
    inputs=st.sampled_from([1, 2, 3, 4, 7, 16, 20, 48]),
    outputs=st.sampled_from([16, 32, 48]),
    height=st.integers(1, 13),
    width=st.integers(1, 13),
    bias=st.booleans(),
)
def test_a_convolution_of_any_size(frames, inputs, outputs, height, width, bias):
    layer = convolution(inputs, outputs, bias=bias)
    x = pictures(frames, inputs, height, width, learn=inputs % 16 == 0)
    leaves = [*layer.parameters(), *([x] if x.requires_grad else [])]
    assert "FillBackward" in agree(lambda: layer(x), leaves)


@given(st.integers(3, 19), st.integers(3, 9), st.tuples(*[st.integers(0, 1)] * 2), st.booleans())
def test_a_pool_of_any_size_breaks_ties_as_torch_does(height, width, padding, ceil):
    x = pictures(2, 16, height, width).round().requires_grad_()
    run = lambda: functional.max_pool2d(x, 3, 2, padding, ceil_mode=ceil)  # noqa: E731
    assert "FillBackward" in agree(run, [x], 1e-6)


def in_place(a, b, x):
    y = a(x)
    kept = b(y).clone()
    y = a(x)
    y += x
    return functional.relu(y, inplace=True) * kept


USES = {
    "in place": in_place,
    "a shared layer": lambda a, b, x: b(a(a(x).relu())),
    "one result used twice": lambda a, b, x: (y := a(x)) + y + b(y.relu()) + y.relu(),
    "two branches": lambda a, b, x: torch.cat([a(x), b(x) + x]),
    "another activation": lambda a, b, x: b(functional.gelu(a(x))) * 2 + x,
    "a scaled sum": lambda a, b, x: torch.add(a(x), b(x), alpha=3),
    "a broadcast sum": lambda a, b, x: a(x) + b(x).mean((2, 3), keepdim=True),
    "a stopped gradient": lambda a, b, x: a(x) + b(a(x).detach()),
    "made weights": lambda a, b, x: functional.conv2d(b(x), 2 * a.weight, a.bias, padding="same"),
    "a stride": lambda a, b, x: functional.conv2d(b(x), a.weight, a.bias, stride=2, padding=1),
    "another pool": lambda a, b, x: b(functional.max_pool2d(a(x), 2)),
    "channels first": lambda a, b, x: b(a(x.contiguous()).contiguous().relu()),
    "other frames": lambda a, b, x: torch.cat([a(x), b(x[:2])]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_whatever_a_model_does_around_its_layers(use):
    a, b, x = convolution(16, 16), convolution(16, 16), pictures(5, 16, 6, 7, learn=True)
    assert "FillBackward" in agree(lambda: use(a, b, x), [x, *a.parameters(), *b.parameters()])


def test_a_frozen_layer_gets_no_gradient():
    frozen, free, x = convolution(3, 16), convolution(16, 16), pictures(2, 3, 8, 8)
    frozen.requires_grad_(False)
    agree(lambda: free(frozen(x).relu()), free.parameters())
    with Deferring(compiled()):
        free(frozen(x).relu()).sum().backward()
    assert frozen.weight.grad is None and free.weight.grad is not None


def test_new_weights_are_used_at_once():
    layer, x = convolution(3, 16), pictures(2, 3, 8, 8)
    with torch.no_grad(), Deferring(compiled()):
        before = layer(x)
        layer.weight.data.mul_(2), layer.bias.data.mul_(2)
        after = layer(x)
    torch.testing.assert_close(after, 2 * before)


def test_a_nan_is_never_hidden():
    layer, x = convolution(16, 16), pictures(1, 16, 8, 8)
    layer.weight.data[3, 0, 0, 0] = torch.nan
    with torch.no_grad(), Deferring(compiled()):
        y = functional.max_pool2d(layer(x), 3, 2).relu()
    assert y[:, 3].isnan().all() and y[:, 4].isfinite().all()


def test_the_gradient_is_the_same_to_the_bit_each_time():
    model = nn.Sequential(convolution(3, 32), nn.ReLU(), convolution(32, 16))
    x, models = pictures(37, 3, 9, 9), [copy.deepcopy(model) for _ in range(2)]
    for each in models:
        with Deferring(compiled()):
            each(x).square().sum().backward()
    assert all(map(torch.equal, *([w.grad for w in each.parameters()] for each in models)))
