from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from algorithms.blame_last_steps import blame_last_steps
from evaluator.documents.errors import Failure
from procgen_kit.plugins.catalogue import register_reward_transform
from procgen_kit.sampling.trajectories import split, transformed_rewards


def batch_of(ends):
    """Its first row is the ends of the step before the batch."""
    ends = np.array(ends, bool)
    places = np.arange(ends[1:].size, dtype=np.float32).reshape(ends[1:].shape)
    columns = {"rewards": places, "obs": {"place": places[..., None]}}
    return columns | {"terminateds": ends[1:], "episode_starts": ends[:-1]}


batches = arrays(bool, st.tuples(st.integers(2, 12), st.integers(1, 4))).map(batch_of)


@given(batches)
def test_splitting_loses_nothing_and_adds_nothing(batch):
    trajectories = split(batch)
    joined = np.concatenate([each["obs"]["place"][:, 0] for each in trajectories])
    assert joined.tolist() == batch["rewards"].T.flatten().tolist()
    negated = partial(lambda all_of_them: [-each["rewards"] for each in all_of_them])
    assert (transformed_rewards(batch, negated) == -batch["rewards"]).all()


@given(batches)
def test_a_trajectory_is_one_episode_and_says_where_the_batch_cut_it(batch):
    for each in split(batch):
        assert len(each) and not each["terminateds"][:-1].any()
        first, last = each.steps.start == 0, each.steps.stop == len(batch["rewards"])
        assert each.cut_at_start == (first and not batch["episode_starts"][0, each.slot])
        assert each.cut_at_end == (last and not batch["terminateds"][-1, each.slot])


def test_only_an_end_with_no_reward_is_blamed_on_its_last_steps():
    batch = batch_of([[1], [0], [0], [1], [1], [0], [1], [0]])
    batch["rewards"][:, 0] = [0, 0, 0, 0, 0, 10, 0]
    blamed = transformed_rewards(batch, partial(blame_last_steps, steps=2))
    assert blamed[:, 0].tolist() == [0, -0.5, -0.5, -1, 0, 10, 0]


@pytest.mark.parametrize(
    "wrong", [lambda t: None, lambda t: [1.0], lambda t: [np.zeros(9)], lambda t: [[0, np.nan]]]
)
def test_rewards_of_the_wrong_length_are_refused(wrong):
    with pytest.raises(Failure, match="one finite reward for each step"):
        transformed_rewards(batch_of([[0], [0], [0]]), partial(wrong))


def test_the_policy_learns_from_the_transformed_rewards(build):
    register_reward_transform("count", lambda found, by=1: [by * np.arange(len(t)) for t in found])
    batch = build("config.reward_transforms=[count: {by: 2}]").sample()
    assert batch["rewards"].reshape(16, 4).T.tolist() == [list(range(0, 32, 2))] * 4
