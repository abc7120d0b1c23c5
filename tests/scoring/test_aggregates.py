import numpy as np
import pytest
from evaluator.scoring.aggregates import ScoreSample, interquartile_mean, mean
from evaluator.scoring.aggregates import probability_of_improvement as improvement

# Five runs of six games, with ties. The expected values below are rliable's, as printed by
# benchmarks/check_aggregates.py.
A, B = (np.random.RandomState(seed).normal(seed / 5, 0.3, (5, 6)).round(1) for seed in (1, 2))


def test_the_aggregates_and_their_intervals_match_rliable():
    sample = ScoreSample(A[:, :, None])
    assert sample.interval(mean).value == pytest.approx(0.183333, abs=1e-6)
    assert sample.interval(interquartile_mean).value == pytest.approx(0.18125)
    assert improvement(A, B) == pytest.approx(0.593333, abs=1e-6)
    assert sample.interval(mean)[1:] == pytest.approx((0.096667, 0.273333), abs=0.007)
    assert sample.interval(interquartile_mean)[1:] == pytest.approx((0.0625, 0.30625), abs=0.007)


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert interquartile_mean(np.array([[-99.0, 1], [3, 99]])) == 2


def test_with_one_run_the_interval_comes_from_resampling_episodes():
    interval = ScoreSample([[[0.0, 1.0] * 200]]).interval(mean)
    assert interval == pytest.approx((0.5, 0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.004)


def test_too_few_or_identical_episodes_give_no_interval():
    def shown(*episodes):
        return f"{ScoreSample([[episodes]]).interval(mean):.1f}"

    assert (shown(0.0, 1.0), shown(*[0.0] * 50)) == ("0.5", "0.0")
    assert shown(*[0.0, 1.0] * 50) == "0.5 [0.4, 0.6]"


def test_the_probability_of_improvement_never_holds_all_pairs_of_runs(monkeypatch):
    before, after = np.random.default_rng(0).integers(3, size=(2, 50, 7, 4)).astype(float)
    all_pairs = np.sign(after[:, :, None] - before[:, None]).mean((1, 2, 3))
    sizes, sign = [], np.sign
    monkeypatch.setattr(np, "sign", lambda gaps: sizes.append(gaps.size) or sign(gaps))
    found = improvement(before, after)
    assert found == pytest.approx((all_pairs + 1) / 2) and max(sizes) == before.size
