"""Compare the CPU kernels with torch, on the baseline and on patterns found in users' models."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from models.impala_cnn_torch import Impala, ImpalaOptions
from procgen_kit.learning.execution.kernels.library import load_library
from procgen_kit.learning.execution.kernels.recorder import OperationRecorder
from procgen_kit.learning.frames import normalise_frames


def feature_maps(*shape, learn=False):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_(learn)


def convolution(inputs, outputs, **options):
    layer = nn.Conv2d(inputs, outputs, 3, **{"padding": 1} | options)
    return layer.to(memory_format=torch.channels_last)


def autograd_nodes(output):
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if node := waiting.pop():
            found.add(node.name())
            waiting += [following for following, _ in node.next_functions]
    return found


def assert_matches_torch(run, leaves, tolerance=1e-4, flags=""):
    """Compare outputs and each leaf's gradient by norm. Return the autograd nodes' names."""
    with OperationRecorder(load_library(flags), poison=True):
        found = run()
    with torch.no_grad(), OperationRecorder(load_library(flags), poison=True):
        acted = run()
    recorded, expected, leaves = autograd_nodes(found), run(), list(leaves)
    output_grad = torch.randn_like(expected)
    pairs = zip(
        *(torch.autograd.grad(y, leaves, output_grad) for y in (found, expected)), strict=True
    )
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
def test_baseline_gradients_match_fp32_within_half_a_percent(flags):
    """Rounding error is near 1e-5. The rest comes from rare ReLUs or maxima that rounding flips."""
    model = Impala(Box(0, 255, (64, 64, 3), np.uint8), 15, ImpalaOptions()).to(
        memory_format=torch.channels_last
    )
    frames = torch.randint(256, (19, 64, 64, 3), dtype=torch.uint8)
    recorded = assert_matches_torch(
        lambda: torch.column_stack(model(frames)), model.parameters(), 5e-3, flags
    )
    assert "FusedSubgraphBackward" in recorded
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
    x = feature_maps(frames, inputs, height, width, learn=inputs % 16 == 0)
    leaves = [*layer.parameters(), *([x] if x.requires_grad else [])]
    assert "FusedSubgraphBackward" in assert_matches_torch(lambda: layer(x), leaves)


@given(st.integers(3, 19), st.integers(3, 9), st.tuples(*[st.integers(0, 1)] * 2), st.booleans())
def test_a_pool_of_any_size_breaks_ties_as_torch_does(height, width, padding, ceil):
    x = feature_maps(2, 16, height, width).round().requires_grad_()
    run = lambda: functional.max_pool2d(x, 3, 2, padding, ceil_mode=ceil)  # noqa: E731
    assert "FusedSubgraphBackward" in assert_matches_torch(run, [x], 1e-6)


@given(
    channels=st.integers(1, 15),
    size=st.tuples(st.integers(3, 21), st.integers(3, 21)),
    padding=st.tuples(*[st.integers(0, 1)] * 2),
    ceil=st.booleans(),
    centre=st.booleans(),
)
def test_frames_through_a_first_layer_and_a_pool_of_any_size(channels, size, padding, ceil, centre):
    frames = torch.randint(256, (10, *size, channels), dtype=torch.uint8)
    layer = convolution(channels, 32)
    for scale in (4 / 255, torch.linspace(2, 6, channels) / 255):

        def run(scale=scale):
            features = layer(normalise_frames(frames, scale, centre))
            return functional.max_pool2d(features, 3, 2, padding, ceil_mode=ceil)

        recorded = assert_matches_torch(run, layer.parameters(), 5e-3)
        assert not any("Convolution" in name or "Pool" in name for name in recorded)


@pytest.mark.parametrize("kernels", [False, True])
def test_normalised_frames_have_their_worked_values(kernels):
    frames = torch.tensor([[[[0, 10], [4, 30]]]], dtype=torch.uint8)  # Two pixels of two channels.
    with OperationRecorder(load_library(), poison=True) if kernels else nullcontext():
        scaled, centred = normalise_frames(frames, 0.5), normalise_frames(frames, 0.5, centre=True)
        by_channel = normalise_frames(frames, torch.tensor([0.5, 3]), centre=True)
    assert scaled.tolist() == [[[[0, 2]], [[5, 15]]]]
    assert centred.tolist() == [[[[-1, 1]], [[-5, 5]]]]
    assert by_channel.tolist() == [[[[-1, 1]], [[-30, 30]]]]


def test_a_learned_scale_of_the_frames_gets_its_gradient():
    frames = torch.randint(256, (4, 8, 8, 3), dtype=torch.uint8)
    layer, scales = convolution(3, 16), torch.full((3,), 1 / 255, requires_grad=True)
    assert_matches_torch(lambda: layer(normalise_frames(frames, scales)), [scales], 5e-3)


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
    "computed weights": lambda a, b, x: functional.conv2d(
        b(x), 2 * a.weight, a.bias, padding="same"
    ),
    "mirrored weights": lambda a, b, x: functional.conv2d(
        b(x), a.weight.lerp(a.weight.flip(3), 0.5), a.bias, padding=1
    ),
    "a mirrored feature map": lambda a, b, x: b(a(x).flip(3)),
    "a blend of feature maps": lambda a, b, x: x.lerp(a(x), 0.3).lerp(end=b(x), weight=0.5),
    "a stride": lambda a, b, x: functional.conv2d(b(x), a.weight, a.bias, stride=2, padding=1),
    "another pool": lambda a, b, x: b(functional.max_pool2d(a(x), 2)),
    "channels first": lambda a, b, x: b(a(x.contiguous()).contiguous().relu()),
    "another batch size": lambda a, b, x: torch.cat([a(x), b(x[:2])]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_kernels_match_torch_when_mixed_with_other_operations(use):
    a, b, x = convolution(16, 16), convolution(16, 16), feature_maps(5, 16, 6, 7, learn=True)
    assert "FusedSubgraphBackward" in assert_matches_torch(
        lambda: use(a, b, x), [x, *a.parameters(), *b.parameters()]
    )


def test_mirror_sharing_leaves_the_convolutions_in_one_subgraph():
    options = ImpalaOptions(blocks=1, mirror_sharing=True)
    stages = Impala(Box(0, 255, (64, 64, 3), np.uint8), 15, options).stages
    with OperationRecorder(load_library()):
        output = stages(feature_maps(2, 3, 64, 64))
    earlier = [node.name() for node, _ in output.grad_fn.next_functions if node]
    assert output.grad_fn.name() == "FusedSubgraphBackward"
    assert "FusedSubgraphBackward" not in earlier
    assert sum("Accumulate" in name for name in earlier) == 9  # Every convolution's bias.


def test_a_frozen_layer_gets_no_gradient():
    frozen, free, x = convolution(3, 16), convolution(16, 16), feature_maps(2, 3, 8, 8)
    frozen.requires_grad_(False)
    assert_matches_torch(lambda: free(frozen(x).relu()), free.parameters())
    with OperationRecorder(load_library()):
        free(frozen(x).relu()).sum().backward()
    assert frozen.weight.grad is None and free.weight.grad is not None


def test_weight_changes_take_effect_immediately():
    layer, x = convolution(3, 16), feature_maps(2, 3, 8, 8)
    with torch.no_grad(), OperationRecorder(load_library()):
        before = layer(x)
        layer.weight.data.mul_(2), layer.bias.data.mul_(2)
        after = layer(x)
    torch.testing.assert_close(after, 2 * before)


def test_nan_propagates_through_conv_pool_and_relu():
    layer, x = convolution(16, 16), feature_maps(1, 16, 8, 8)
    layer.weight.data[3, 0, 0, 0] = torch.nan
    with torch.no_grad(), OperationRecorder(load_library()):
        y = functional.max_pool2d(layer(x), 3, 2).relu()
    assert y[:, 3].isnan().all() and y[:, 4].isfinite().all()


def test_gradients_are_bitwise_reproducible():
    model = nn.Sequential(convolution(3, 32), nn.ReLU(), convolution(32, 16))
    x, models = feature_maps(37, 3, 9, 9), [copy.deepcopy(model) for _ in range(2)]
    for each in models:
        with OperationRecorder(load_library()):
            each(x).square().sum().backward()
    assert all(map(torch.equal, *([w.grad for w in each.parameters()] for each in models)))
