import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import procgen_kit
from algorithms.augmentations.mirror import mirror
from models.impala_cnn_torch import Impala, ImpalaOptions
from models.mirror_sharing import action_partners

# On 65 columns, the max-pools' windows lie symmetrically. On 64 they are one pixel to one side.
IMAGE = Box(0, 255, (17, 65, 6), np.uint8)
SWAPPED = [6, 7, 8, 3, 4, 5, 0, 1, 2, 9, 10, 11, 12]


def impala(space=IMAGE, actions=13, **options):
    torch.manual_seed(0)
    defaults = {"mirror_sharing": True, "zero_value_head": False, "padding": "symmetric"}
    return Impala(space, actions, ImpalaOptions(**defaults | {"blocks": 1} | options))


def frames(count=4):
    return torch.randint(256, (count, *IMAGE.shape), dtype=torch.uint8)


def is_symmetric(model, observations, mirrored):
    (logits, values), (other_logits, other_values) = model(observations), model(mirrored)
    assert not torch.allclose(logits, other_logits, atol=1e-5)  # Left and right are told apart.
    same_policy = torch.allclose(logits, other_logits[:, SWAPPED], atol=1e-5)
    return same_policy and torch.allclose(values, other_values, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"flatten": "channels_first", "hidden_size": 33, "channels": [5, 7, 9]},
        {"average_pool": 3, "norm": "group", "attention_heads": 3},
        {"average_pool": 1, "feature_norm": True, "attention_heads": 6, "centre_gain": 4},
    ],
)
def test_a_mirrored_frame_has_the_same_value_and_mirrored_actions(options):
    model, x = impala(**options), frames()
    assert is_symmetric(model, x, x.flip(2))
    assert not is_symmetric(impala(**options, mirror_sharing=False), x, x.flip(2))


def test_a_vector_input_does_not_displace_the_partners_of_the_attention_heads():
    model, x = impala(Dict(image=IMAGE, time=Box(0, 1, (3,))), attention_heads=2), frames()
    time = torch.zeros(4, 3)
    assert is_symmetric(model, {"image": x, "time": time}, {"image": x.flip(2), "time": time})


def test_what_is_learned_on_a_frame_holds_for_its_mirror_image():
    model, x = impala(attention_heads=2), frames(1)
    matrices = [w for name, w in model.named_parameters() if w.dim() > 1 and "weight" in name]
    optimizer = torch.optim.Adam(matrices, 3e-4)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x)[0], torch.tensor([1])).backward()
        optimizer.step()
    left, right = model(x)[0].softmax(1)[0, 1], model(x.flip(2))[0].softmax(1)[0, 7]
    assert left > 0.3 and right.item() == pytest.approx(left.item(), abs=1e-4)


def test_biases_can_break_the_symmetry():
    model, x = impala(bias="random"), frames()
    assert not is_symmetric(model, x, x.flip(2))


def test_the_shared_weights_start_with_the_usual_variance():
    x = torch.randn(8, 32, 16, 16)
    shared, plain = (impala(mirror_sharing=on).stages[2].conv(x).std() for on in (True, False))
    assert shared.item() == pytest.approx(plain.item(), rel=0.05)


def test_the_previous_action_s_weights_start_and_act_as_they_do_without_sharing():
    shared, plain = (impala(previous_action=True, mirror_sharing=on).hidden for on in (True, False))
    x = torch.eye(shared.in_features)[-13:]
    assert torch.equal(shared(x), plain(x))


def test_the_actions_are_paired_as_the_mirror_augmentation_pairs_them():
    _, moves = mirror(torch.zeros(1, 3, 4, 4), share=1)
    assert action_partners(13).indices.tolist() == SWAPPED == [*moves[0].tolist(), 9, 10, 11, 12]


@pytest.mark.parametrize("outputs", [5, 256])
def test_outputs_that_are_not_procgen_s_actions_are_not_paired(outputs):
    model = impala(actions=outputs)
    assert model(frames())[0].shape == (4, outputs) and type(model.policy_head) is torch.nn.Linear


def test_a_recurrent_model_with_shared_weights_trains_and_loads(train):
    options = "{channels: [16], mirror_sharing: true, lstm_size: 8, previous_action: true}"
    algorithm = train(f"config.model.custom_model_config={options}")
    trained = algorithm.policy.model.network.hidden
    loaded = procgen_kit.load(algorithm.spec.run.path).module.hidden
    x = torch.randn(2, trained.in_features)
    assert torch.allclose(loaded(x), trained(x), atol=1e-6)
