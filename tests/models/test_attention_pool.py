import pytest
import torch
from torch.nn import functional

from models.attention_pool import AttentionPool


def pool_that_seeks_channels_0_and_1():
    pool = AttentionPool(channels=3, height=5, width=7, heads=2)
    pool.queries.load_state_dict({"weight": 20 * torch.eye(2, 3), "bias": torch.zeros(2)})
    return pool


def test_each_head_reports_the_features_and_the_place_of_its_sprite():
    first, second = torch.tensor([4.0, 0, 1]), torch.tensor([0.0, 2, 5])
    feature_map = torch.zeros(1, 3, 5, 7)
    feature_map[0, :, 0, 6], feature_map[0, :, 3, 3] = first, second
    features, places = pool_that_seeks_channels_0_and_1()(feature_map)[0].split(6)
    expected = functional.layer_norm(torch.stack([first, second]), (3,))
    assert torch.allclose(features, expected.flatten(), atol=1e-4)
    assert places.tolist() == pytest.approx([-3, 3, 1.5, 0], abs=1e-4)


def test_position_logits_make_a_head_watch_one_place():
    torch.manual_seed(0)
    pool = AttentionPool(channels=3, height=5, width=7, heads=1)
    pool.position_logits.data[0, 4 * 7] = 100
    assert torch.allclose(pool(torch.rand(4, 3, 5, 7))[:, -2:], torch.tensor([3.0, -3.0]))


def test_features_that_grow_do_not_sharpen_the_attention():
    torch.manual_seed(0)
    pool, feature_map = pool_that_seeks_channels_0_and_1(), torch.rand(2, 3, 5, 7)
    assert torch.allclose(pool(feature_map), pool(1000 * feature_map), atol=1e-2)


def test_an_empty_feature_map_has_finite_outputs_and_gradients():
    feature_map = torch.zeros(2, 3, 5, 7, requires_grad=True)
    outputs = pool_that_seeks_channels_0_and_1()(feature_map)
    outputs.square().sum().backward()
    assert outputs.isfinite().all() and feature_map.grad.isfinite().all()
