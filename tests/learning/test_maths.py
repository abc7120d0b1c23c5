"""Compare the maths with slow, obvious reference implementations and worked numbers."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evaluator.documents.errors import Failure
from procgen_kit.learning import losses
from procgen_kit.learning.advantages import advantages, explained_variance, standardized
from procgen_kit.learning.schedules import scheduled
from procgen_kit.sampling.rewards import Moments
from procgen_kit.sampling.sampler import sample_actions

unit = st.floats(0, 1)


@given(st.integers(0, 999), st.integers(1, 8), unit, unit)
def test_advantages_are_weighted_sums_of_td_errors_within_an_episode(seed, length, gamma, lam):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=(length, 3)), rng.normal(size=(length + 1, 3))
    ends = rng.random((length, 3)) < 0.3
    expected = np.zeros((length, 3))
    for start, env in np.ndindex(length, 3):
        for t in range(start, length):
            following = 0 if ends[t, env] else values[t + 1, env]
            error = rewards[t, env] + gamma * following - values[t, env]
            expected[start, env] += (gamma * lam) ** (t - start) * error
            if ends[t, env]:
                break
    found = advantages(*map(torch.tensor, (rewards, values, gamma * ~ends)), lam)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_with_lambda_1_an_advantage_is_the_return_minus_the_value():
    rewards, values = torch.tensor([[1.0], [2.0]]), torch.tensor([[5.0], [7.0], [4.0]])
    found = advantages(rewards, values, torch.full((2, 1), 0.5), lam=1)
    assert found.flatten().tolist() == [1 + 0.5 * 2 + 0.25 * 4 - 5, 2 + 0.5 * 4 - 7]


def test_standardising_uses_the_population_std_and_accepts_one_sample():
    assert standardized(torch.tensor([1.0, 3.0])).tolist() == pytest.approx([-1, 1])
    assert standardized(torch.tensor([5.0])).tolist() == [0]


def test_explained_variance():
    targets = torch.tensor([0.0, 2.0])
    assert explained_variance(targets + 9, targets) == 1
    assert explained_variance(targets / 2, targets) == 0.75
    assert explained_variance(targets, torch.ones(2)) == 0


def test_policy_clipping_limits_gains_but_not_losses():
    ratios, advantage = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    found = losses.clipped_policy_loss(ratios, advantage, 0.2)
    assert found.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])


def test_value_clipping_limits_the_change_in_value_not_the_error():
    values = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    errors = losses.clipped_squared_error(values, torch.zeros(3), torch.full((3,), 10.0), 0.2)
    errors.sum().backward()
    assert errors.tolist() == pytest.approx([9.9**2, 9.8**2, 10.5**2])
    assert values.grad.tolist() == pytest.approx([-19.8, 0, -21])


def test_entropy_and_kl_by_worked_numbers():
    even, skewed = torch.zeros(1, 2), torch.tensor([[0.25, 0.75]]).log()
    assert losses.entropy(even).item() == pytest.approx(math.log(2))
    assert losses.kl_divergence(even, skewed).item() == pytest.approx(0.5 * math.log(4 / 3))


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=5), min_size=1, max_size=5))
def test_running_moments_match_those_of_the_concatenated_data(pieces):
    moments = Moments(count=0)
    for piece in pieces:
        moments = moments.including(np.array(piece))
    whole = np.concatenate(pieces)
    assert (moments.mean, moments.variance) == pytest.approx((whole.mean(), whole.var()), abs=1e-8)


def test_a_schedule_is_linear_between_points_and_constant_outside_them():
    assert [scheduled(9, [(10, 1), (20, 0)], now) for now in (0, 15, 99)] == [1, 0.5, 0]
    assert scheduled(9, None, 15) == 9


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.75), (0.5, 0.9), (0, 1)])
def test_action_sampling_follows_the_temperature(temperature, share):
    logits = torch.tensor([0.25, 0.75]).log().expand(20_000, 2)
    actions = sample_actions(logits, temperature, torch.Generator().manual_seed(0))
    assert actions.float().mean().item() == pytest.approx(share, abs=0.01)


def test_an_action_masked_with_minus_infinity_adds_nothing_to_entropy_kl_or_their_gradients():
    def results(masked):
        logits = torch.tensor([[0.5, -1.0]], requires_grad=True)
        new, old = (
            torch.cat([x, torch.full((1, masked), -math.inf)], 1) for x in (logits, -logits)
        )
        terms = torch.cat([losses.entropy(new), losses.kl_divergence(old.detach(), new)])
        return terms, torch.autograd.grad(65536 * terms.sum(), logits)  # As fp16's loss scale does.

    torch.testing.assert_close(results(masked=2), results(masked=0))


@pytest.mark.parametrize(
    "call",
    [
        lambda row, column: losses.clipped_policy_loss(row, column, 0.2),
        lambda row, column: losses.clipped_squared_error(column, row, row, None),
        lambda row, column: losses.clipped_squared_error(row, column, row, 0.2),
        lambda row, column: explained_variance(column, row),
        lambda row, column: advantages(row, torch.ones(4, 1), row, 0.9),
    ],
)
def test_a_column_is_not_broadcast_against_a_row(call):
    with pytest.raises(Failure, match=r"would broadcast to \[3, 3\]"):
        call(torch.ones(3), torch.ones(3, 1))
