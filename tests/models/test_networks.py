import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from models.impala_cnn_torch import Impala, ImpalaOptions
from models.inputs import Inputs
from procgen_kit.learning.columns import select_rows
from procgen_kit.sampling.sampler import EnvState

OPTIONS = "config.model.custom_model_config"


def impala(channels_in=3, **options):
    torch.manual_seed(0)
    return Impala(
        Box(0, 255, (64, 64, channels_in), np.uint8),
        15,
        ImpalaOptions(**{"zero_value_head": False} | options),
    )


@pytest.mark.parametrize("run", ["BatchedPPO", "PPO"])
def test_with_batch_norm_and_dropout_acting_is_independent_of_the_batch(train, run):
    overrides = (f"{OPTIONS}.norm=batch", f"{OPTIONS}.dropout=0.5", "stop.timesteps_total=128")
    algorithm = train(f"run={run}", "config.num_envs_per_env_runner=64", *overrides)
    policy, rng = algorithm.policy, np.random.default_rng(0)
    inputs = {
        "obs": rng.integers(256, size=(64, 64, 64, 3), dtype=np.uint8),
        "episode_starts": np.zeros(64, bool),
        "prev_actions": np.zeros(64, np.int64),
    }
    assert policy.model.training  # The update left the model in training mode.
    together, alone = policy.act(inputs)[0][:1], policy.act(select_rows(inputs, slice(1)))[0]
    assert torch.allclose(alone, together, atol=1e-6)
    policy.model.train()
    assert not torch.allclose(policy.network(policy.network.load(inputs))[0][:1], alone, atol=1e-4)


@pytest.mark.parametrize("channels", [(32, 64, 64, 64, 64), (32, 64, 128, 128, 128), (4,) * 8])
def test_impala_takes_any_widths_depth_and_input_channels(channels):
    logits, values = impala(7, channels=channels)(torch.zeros(2, 64, 64, 7, dtype=torch.uint8))
    assert (logits.shape, values.shape) == ((2, 15), (2,))


def test_fixup_starts_every_block_as_the_identity_with_a_smaller_first_layer():
    plain, fixed, x = impala(blocks=3), impala(blocks=3, fixup=True), torch.randn(1, 16, 8, 8)
    assert torch.equal(fixed.stages[0].blocks(x), x)
    first = [model.stages[2].blocks[2].first.weight for model in (plain, fixed)]
    assert torch.allclose(first[0] / 3, first[1])  # Fixup divides by √9 for nine blocks.


def test_average_pooling_shrinks_the_dense_layer():
    assert [impala(average_pool=n).hidden.in_features for n in (None, 2, 1)] == [2048, 128, 32]


@pytest.mark.parametrize(("average_pool", "pooled"), [(None, 2048), (1, 32)])
def test_attention_heads_feed_the_dense_layer_beside_the_other_features(average_pool, pooled):
    model = impala(average_pool=average_pool, attention_heads=3)
    assert model.hidden.in_features == pooled + 3 * (32 + 2)
    model(torch.randint(256, (2, 64, 64, 3)))[1].sum().backward()
    assert model.attention.queries.weight.grad.any() and model.attention.position_logits.grad.any()


@pytest.mark.parametrize("enabled", [False, True])
def test_the_previous_action_is_used_only_if_enabled(build, enabled):
    algorithm = build(f"{OPTIONS}.previous_action={enabled}")
    inputs, act = EnvState(algorithm.envs.env).inputs, algorithm.policy.act
    other = inputs | {"prev_actions": inputs["prev_actions"] + 1}
    assert torch.equal(act(inputs)[1], act(other)[1]) != enabled


@pytest.mark.parametrize(("high", "dtype"), [(255, np.uint8), (1, np.float32), (255, np.int16)])
def test_an_image_is_scaled_by_the_bounds_of_its_space(high, dtype):
    space = Box(0, high, (2, 8, 8, 3), dtype)
    image, _ = Inputs(space)(torch.from_numpy(space.high[None]))
    assert torch.equal(image, torch.ones(1, 6, 8, 8))


@pytest.mark.parametrize("gain", [None, 4])
def test_centre_gain_makes_the_output_invariant_to_a_uniform_tint(gain):
    model, frames = impala(centre_gain=gain), torch.randint(200, (2, 64, 64, 3))
    tinted = frames + torch.tensor([50, 0, 20])
    assert torch.allclose(model(frames)[1], model(tinted)[1], atol=1e-4) == bool(gain)


def test_a_list_of_gains_follows_the_channels_across_a_dict_s_images():
    space = Dict({name: Box(0, 255, (1, 2, n), np.uint8) for name, n in (("a", 1), ("b", 2))})
    pixels = torch.tensor([0, 255], dtype=torch.uint8).reshape(1, 1, 2, 1)
    observations = {"a": pixels, "b": pixels.repeat(1, 1, 1, 2)}
    image, _ = Inputs(space)(observations, torch.tensor([2.0, 4, 6]))
    assert torch.allclose(image[0, :, 0], torch.tensor([[-1.0, 1], [-2, 2], [-3, 3]]))


def test_a_channel_s_gain_acts_as_a_factor_on_its_weights_and_is_not_stored():
    listed, plain = impala(centre_gain=[4, 4, 32]), impala(centre_gain=4)
    plain.load_state_dict(listed.state_dict())
    plain.stages[0].conv.weight.data[:, 2] *= 8
    frames = torch.randint(256, (2, 64, 64, 3))
    assert torch.allclose(listed(frames)[1], plain(frames)[1], atol=1e-4)


def test_a_list_of_gains_must_have_one_for_each_channel():
    with pytest.raises(ValueError, match=r"lists 6 gains.*as one number or as a list of 3"):
        impala(centre_gain=[4] * 6)


@pytest.mark.parametrize("gains", [0, [], [4, 4, -1]])
def test_every_gain_must_be_positive(gains):
    with pytest.raises(ValueError, match="give a gain above 0"):
        impala(centre_gain=gains)


@pytest.mark.parametrize("norm", [False, True])
def test_feature_norm_makes_the_output_invariant_to_feature_scale(norm):
    model, frames = impala(feature_norm=norm), torch.randint(100, (2, 64, 64, 3))
    assert torch.allclose(model(frames)[1], model(2 * frames)[1], atol=1e-2) == norm


def test_blocks_can_differ_between_stages():
    assert [len(stage.blocks) for stage in impala(blocks=[0, 2, 1]).stages] == [0, 2, 1]
    with pytest.raises(ValueError, match="as one number or as a list of 3"):
        impala(blocks=[1, 1])
    with pytest.raises(ValueError, match="cannot be negative"):
        impala(blocks=[1, -1, 1])


@pytest.mark.parametrize("zero", [False, True])
def test_a_zero_value_head_predicts_zero_whatever_the_initializer(zero):
    _, values = impala(zero_value_head=zero, bias="random")(torch.randint(256, (2, 64, 64, 3)))
    assert values.any() != zero
