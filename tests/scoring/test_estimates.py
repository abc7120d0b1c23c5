import pytest

from evaluator.rules.ranges import score_range
from evaluator.scoring.statistics import Estimate


def test_a_score_runs_from_blind_to_max_and_is_not_clipped():
    assert [score_range("coinrun").score(each) for each in (0, 5, 10)] == [-1, 0, 1]
    assert score_range("starpilot", "hard").score(35) == 1


def test_published_ppo_gets_its_known_score():
    at_8m = {  # From openai/train-procgen.
        "bigfish": 9.62,
        "bossfight": 7.31,
        "caveflyer": 6.08,
        "chaser": 2.55,
        "climber": 6.09,
        "coinrun": 8.07,
        "dodgeball": 1.97,
        "fruitbot": 24.88,
        "heist": 3.80,
        "jumper": 6.80,
        "leaper": 5.37,
        "maze": 7.87,
        "miner": 7.95,
        "ninja": 5.83,
        "plunder": 7.20,
        "starpilot": 28.74,
    }
    scores = [score_range(game).score(mean) for game, mean in at_8m.items()]
    assert sum(scores) / 16 == pytest.approx(0.388, abs=5e-4)


def test_standard_errors_match_worked_examples():
    returns = Estimate.of([0, 10, 10, 10])
    assert returns == Estimate(7.5, 2.5)
    assert returns.scored(score_range("coinrun")) == Estimate(0.5, 0.5)
    assert Estimate.mean_of([Estimate(1, 6), Estimate(3, 8)]) == Estimate(2, 5)


def test_one_episode_has_no_standard_error():
    assert f"{Estimate.of([3]):.1f} and {Estimate.of([3, 5]):.1f}" == "3.0 and 4.0 ± 1.0"
    assert Estimate.mean_of([Estimate.of([3]), Estimate(1, 1)]).error is None
