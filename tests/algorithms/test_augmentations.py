import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from algorithms.augmentations.colour_jitter import colour_jitter
from algorithms.augmentations.cutout import cutout
from algorithms.augmentations.mirror import mirror
from algorithms.augmentations.random_convolution import random_convolution
from algorithms.augmentations.scale import scale
from algorithms.augmentations.shift import shift
from evaluator.documents.errors import Failure
from evaluator.games.library import load
from procgen_kit.learning.augment import Augmenter
from procgen_kit.plugins.catalogue import register_augmentation, register_wrapper
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.batched import BatchedWrapper

each_augmentation = pytest.mark.parametrize(
    "augment", [shift, scale, colour_jitter, cutout, random_convolution]
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@each_augmentation
@pytest.mark.parametrize("colours", [1, 3])
def test_random_parameters_differ_per_image_and_are_shared_within_a_stack(augment, colours):
    stack = torch.rand(1, colours, 32, 32).repeat(8, 2, 1, 1)
    augmented = augment(stack)
    assert torch.allclose(augmented[:, :colours], augmented[:, colours:], atol=1e-5)
    assert augmented.shape == stack.shape and len(augmented.flatten(1).unique(dim=0)) > 4


@each_augmentation
def test_augmentations_stay_on_the_input_device(augment):
    assert augment(torch.empty(4, 6, 16, 16, device="meta")).is_meta


def test_a_shift_reaches_every_offset_and_no_further():
    dot = torch.zeros(500, 1, 9, 9)
    dot[:, :, 4, 4] = 1
    positions = {tuple(each) for each in shift(dot, pixels=2).nonzero()[:, 2:].tolist()}
    assert positions == {(row, column) for row in range(2, 7) for column in range(2, 7)}


def test_a_cutout_is_one_rectangle_within_its_size():
    for mask in cutout(torch.ones(50, 1, 16, 16), most=5, coloured=False)[:, 0] == 0:
        height, width = mask.any(1).sum(), mask.any(0).sum()
        assert 1 <= min(height, width) <= max(height, width) <= 5
        assert mask.sum() == height * width


def test_zero_strength_leaves_images_unchanged():
    x = torch.rand(3, 3, 8, 8)
    for same in (shift(x, 0), scale(x, 0), colour_jitter(x, 0, 0, 0, 0), random_convolution(x, 0)):
        assert torch.allclose(same, x, atol=1e-5)


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (4, 5, 3), np.uint8),
        Box(-255, 255, (2, 4, 5, 3), np.int16),
        Box(0, 1, (4, 5, 1)),
    ],
)
def test_observations_keep_their_type_range_and_layout(space):
    given = {"image": torch.from_numpy(np.stack([space.sample()] * 2)), "speed": torch.ones(2, 3)}
    spaces = Dict({"image": space, "speed": Box(0, 9, (3,))})
    result = Augmenter([lambda x: x.flip(-1)], spaces, 15)(given)
    assert torch.equal(result["image"], given["image"].flip(-2))
    assert result["image"].dtype == given["image"].dtype and result["speed"] is given["speed"]
    assert (Augmenter([lambda x: x + 2], spaces, 15)(given)["image"] == space.high.max()).all()


def test_plain_augmentation_changes_ppo_inputs_and_drac_only_adds_a_loss(train):
    register_augmentation("negative", lambda images: 1 - images)

    def first_batch(*overrides):
        run = train("stop.timesteps_total=64", "config.lr=0", *overrides).spec.run
        return read_metrics(run.path)[0]["learner"]

    none, plain = first_batch(), first_batch("config.augmentations=[negative]")
    drac = first_batch("config.augmentations=[negative]", "config.augmentation_mode=DrAC")
    assert plain["vf_loss"] != none["vf_loss"] == drac["vf_loss"] and drac["drac_loss"] > 0
    assert drac["total_loss"] == pytest.approx(none["total_loss"] + 0.1 * drac["drac_loss"], 1e-4)
    assert drac["grad_gnorm"] != none["grad_gnorm"]


def test_dropout_does_not_contribute_to_the_drac_loss(train):
    identity = ("config.augmentations=[shift: {pixels: 0}]", "config.augmentation_mode=drac")
    run = train(
        *identity, "config.model.custom_model_config.dropout=0.5", "stop.timesteps_total=64"
    )
    assert read_metrics(run.spec.run.path)[0]["learner"]["drac_loss"] < 1e-6


@pytest.mark.parametrize("augment", [colour_jitter, cutout, random_convolution])
def test_the_grey_option_treats_three_channels_as_three_frames(augment):
    augmented = augment(torch.rand(4, 1, 8, 8).repeat(1, 3, 1, 1), grey=True)
    assert torch.allclose(augmented, augmented[:, :1], atol=1e-5)


def test_the_mirror_swaps_the_actions_that_the_engine_mirrors():
    buttons = load().ProcgenGym3Env(1, "maze").get_combos()
    other_side = {"LEFT": "RIGHT", "RIGHT": "LEFT"}
    _, (action_map,) = mirror(torch.zeros(1, 3, 2, 2), share=1)
    for action, mirrored in enumerate(action_map):
        assert buttons[mirrored] == tuple(other_side.get(each, each) for each in buttons[action])


def test_mirrored_steps_keep_each_action_s_probability(build):
    run = build("config.augmentations=[mirror]", "config.wrappers=[reduce_actions]")
    steps = run.policy.network.load(run.algorithm.sample())
    steps["action_dist_inputs"] = torch.randn(64, 13)
    mirrored = run.policy.augment.steps(steps)
    flipped = (mirrored["obs"] != steps["obs"]).flatten(1).any(1)
    assert 16 < flipped.sum() < 48
    assert torch.equal(mirrored["obs"][flipped], steps["obs"][flipped].flip(2))
    swapped = torch.tensor([6, 7, 8, 3, 4, 5, 0, 1, 2, 9, 10, 11, 12])
    assert torch.equal(
        mirrored["actions"], swapped[steps["actions"]].where(flipped, steps["actions"])
    )
    previous = swapped[steps["prev_actions"]].where(flipped, steps["prev_actions"])
    assert torch.equal(mirrored["prev_actions"], previous * ~steps["episode_starts"])
    before, after = (
        x["action_dist_inputs"].gather(1, x["actions"][:, None]) for x in (steps, mirrored)
    )
    assert torch.equal(before, after)
    restored = Augmenter.in_original_order(mirrored["action_dist_inputs"], mirrored)
    assert torch.equal(restored, steps["action_dist_inputs"])


def test_in_value_mode_only_the_value_and_auxiliary_losses_see_the_augmentation(build):
    def terms(*flags):
        run = build("config.inverse_dynamics_coeff=1", *flags)
        return run.policy.losses(run.policy.with_advantages(run.algorithm.sample()))

    plain = terms()
    augmented = terms("config.augmentations=[mirror, shift]", "config.augmentation_mode=value")
    changed = {name for name in plain if not torch.equal(plain[name], augmented[name])}
    assert changed == {"vf_loss", "inverse_dynamics_loss", "total_loss"}


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("config.model.custom_model_config.lstm_size=4", "a recurrent model's state"),
        ("config.wrappers=[fewer_actions]", "a wrapper has renumbered them"),
    ],
)
def test_a_mirror_is_refused_where_it_would_teach_wrong_actions(train, flag, problem):
    register_wrapper("fewer_actions", FewerActions)
    with pytest.raises(Failure, match=f"mirror changes actions, but {problem}"):
        train("config.augmentations=[mirror]", flag)


class FewerActions(BatchedWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = Discrete(5)


def test_augmenting_the_observations_alone_is_refused_if_actions_change():
    with pytest.raises(Failure, match="changes the actions too"):
        Augmenter([mirror], Box(0, 1, (2, 2, 3)), 15)(torch.zeros(4, 2, 2, 3))
