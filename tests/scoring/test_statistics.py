"""The statistics give worked values, and keep their error rates in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from evaluator.scoring.statistics import (
    Interval,
    error_rate_per_round,
    interquartile_mean,
    mean_score,
    probability_of_improvement,
    score_difference,
)

SIMULATIONS = 1500


def normal(rng, shape):
    return 0.06 * rng.standard_normal(shape)


def lognormal(rng, shape):
    return 0.1 * (rng.lognormal(0, 0.5, shape) - np.exp(0.5**2 / 2))


def unequal(rng, shape):
    return np.geomspace(0.2, 0.01, shape[-2])[:, None] * rng.standard_normal(shape)


def one_noisy_game(rng, shape):
    return np.r_[0.16, np.full(shape[-2] - 1, 0.02)][:, None] * rng.standard_normal(shape)


def agents(noise, rng, games, seeds, gains=0.0):
    """Draw many evaluations of an agent whose true mean score is 0.5 plus the mean gain."""
    levels = np.linspace(0.1, 0.9, games) if games > 1 else np.array([0.5])
    scores = (levels + gains)[:, None] + noise(rng, (SIMULATIONS, games, seeds))
    return [dict(enumerate(each)) for each in scores.tolist()]


def verdict_in_rounds(old, new, rounds):
    """Stop as `try` does."""
    for seeds in range(1, rounds + 1):
        sides = ({game: runs[:seeds] for game, runs in side.items()} for side in (old, new))
        verdict = score_difference(*sides, error_rate_per_round(rounds)).verdict
        if verdict != "undecided":
            break
    return verdict


def miss_rate(intervals, truth):
    return np.mean(
        [each.low is not None and not each.low <= truth <= each.high for each in intervals]
    )


@pytest.mark.parametrize("noise", [normal, lognormal, unequal, one_noisy_game])
@pytest.mark.parametrize("games", [1, 4, 16])
@pytest.mark.parametrize("seeds", [1, 2, 3, 5])
def test_intervals_cover_and_identical_agents_are_rarely_separated(noise, games, seeds):
    rng = np.random.default_rng([games, seeds])
    gains = np.linspace(0.1, 0, games)
    old, same, new = (agents(noise, rng, games, seeds, each) for each in (0.0, 0.0, gains))
    means = list(map(mean_score, old))
    no_change = list(map(score_difference, old, same))
    change = list(map(score_difference, old, new))

    assert miss_rate(no_change, 0) <= 0.065
    separated = [
        verdict_in_rounds(*pair, seeds) != "undecided" for pair in zip(old, same, strict=True)
    ]
    assert np.mean(separated) <= 0.065
    assert miss_rate(means, 0.5) <= 0.08 and miss_rate(change, gains.mean()) <= 0.08
    assert {each.low is not None for each in means} == {seeds > 1}
    assert {each.low is not None for each in no_change + change} == {seeds > 1 or games > 1}


def test_three_rounds_on_16_games_find_a_gain_of_a_twentieth_nine_times_in_ten():
    rng = np.random.default_rng(0)
    old, new = agents(normal, rng, 16, 3), agents(normal, rng, 16, 3, 0.05)
    verdicts = [verdict_in_rounds(*pair, 3) for pair in zip(old, new, strict=True)]
    assert verdicts.count("better") >= 0.9 * SIMULATIONS and "worse" not in verdicts


def test_on_one_game_the_interval_is_welchs_with_two_thirds_of_its_degrees_of_freedom():
    old, new = [0.1, 0.2, 0.4, 0.3], [0.5, 0.9, 0.6]
    welch = stats.ttest_ind(new, old, equal_var=False)
    gain = np.mean(new) - np.mean(old)
    margin = stats.t.ppf(0.975, welch.df * 2 / 3) * gain / welch.statistic
    found = score_difference({"maze": old}, {"maze": new})
    assert found == pytest.approx((gain, gain - margin, gain + margin))


def test_a_game_counts_by_its_weight_and_not_by_its_number_of_runs():
    scores = {"maze": [0.0, 0.1, 0.2], "secret": [0.8, 1.0]}
    assert mean_score(scores).value == pytest.approx(0.5)
    weights = {"maze": 1, "secret": 3}
    assert mean_score(scores, weights).value == pytest.approx(0.7)
    zeros = {"maze": [0.0], "secret": [0.0]}
    assert score_difference(zeros, scores, weights=weights).value == pytest.approx(0.7)


def test_one_run_each_on_one_game_or_identical_runs_give_no_interval_and_no_verdict():
    starpilot = score_difference({"starpilot": [0.988]}, {"starpilot": [0.840]})
    assert (f"{starpilot:.3f}", starpilot.verdict) == ("-0.148", "undecided")
    assert score_difference({"maze": [0, 0]}, {"maze": [1, 1]}) == Interval(1)
    assert Interval(1).as_stored() == {"value": 1, "low": 1, "high": 1}


def test_the_iqm_and_the_probability_of_improvement_match_rliable():
    """Five runs of six games, with ties. The expected values are those of rliable."""
    a, b = (np.random.RandomState(seed).normal(seed / 5, 0.3, (5, 6)).round(1) for seed in (1, 2))
    a, b = dict(enumerate(a.T)), dict(enumerate(b.T))
    assert mean_score(a).value == pytest.approx(0.183333, abs=1e-6)
    assert interquartile_mean(a) == pytest.approx(0.18125)
    assert probability_of_improvement(a, b) == pytest.approx(0.593333, abs=1e-6)
