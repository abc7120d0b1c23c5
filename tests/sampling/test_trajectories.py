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
    """Build a batch from done flags. The first row of `ends` is for the step before the batch."""
    ends = np.array(ends, bool)
    indices = np.arange(ends[1:].size, dtype=np.float32).reshape(ends[1:].shape)
    columns = {"rewards": indices, "obs": {"index": indices[..., None]}}
    return columns | {"terminateds": ends[1:], "episode_starts": ends[:-1]}


batches = arrays(bool, st.tuples(st.integers(2, 12), st.integers(1, 4))).map(batch_of)


@given(batches)
def test_splitting_covers_every_step_exactly_once(batch):
    trajectories = split(batch)
    joined = np.concatenate([each["obs"]["index"][:, 0] for each in trajectories])
    assert joined.tolist() == batch["rewards"].T.flatten().tolist()
    negated = partial(lambda trajectories: [-each["rewards"] for each in trajectories])
    assert (transformed_rewards(batch, negated) == -batch["rewards"]).all()


@given(batches)
def test_a_trajectory_is_one_episode_and_reports_whether_the_batch_truncated_it(batch):
    for each in split(batch):
        assert len(each) and not each["terminateds"][:-1].any()
        first, last = each.steps.start == 0, each.steps.stop == len(batch["rewards"])
        assert each.cut_at_start == (first and not batch["episode_starts"][0, each.slot])
        assert each.cut_at_end == (last and not batch["terminateds"][-1, each.slot])


def test_blame_last_steps_penalises_only_episodes_that_end_without_reward():
    batch = batch_of([[1], [0], [0], [1], [1], [0], [1], [0]])
    batch["rewards"][:, 0] = [0, 0, 0, 0, 0, 10, 0]
    rewards = transformed_rewards(batch, partial(blame_last_steps, steps=2))
    assert rewards[:, 0].tolist() == [0, -0.5, -0.5, -1, 0, 10, 0]


@pytest.mark.parametrize(
    "wrong", [lambda t: None, lambda t: [1.0], lambda t: [np.zeros(9)], lambda t: [[0, np.nan]]]
)
def test_rewards_of_the_wrong_length_are_refused(wrong):
    with pytest.raises(Failure, match="one finite reward for each step"):
        transformed_rewards(batch_of([[0], [0], [0]]), partial(wrong))


def test_the_policy_learns_from_the_transformed_rewards(build):
    register_reward_transform("count", lambda found, by=1: [by * np.arange(len(t)) for t in found])
    batch = build("config.reward_transforms=[count: {by: 2}]").algorithm.sample()
    assert batch["rewards"].reshape(16, 4).T.tolist() == [list(range(0, 32, 2))] * 4
