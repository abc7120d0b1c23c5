"""Which runs a report counts, where their returns come from, and how methods are named."""

import numpy as np
import pytest

from evaluator.documents.errors import InputError
from evaluator.judging.results import Verdict
from procgen_kit.results.run import STEPS

TRAINING_LEVELS = {"num_levels": 200}
CLOCK = ("stopped", "time_total_s")


def test_curves_are_averaged_over_the_seeds_that_reached_each_step(results):
    results.run("a", "maze", [None, 6, 7, 9], ending=CLOCK)
    results.run("a", "maze", [5, 8], ending=CLOCK)
    results.run("a", "coinrun", [5, 6, 7], ending=CLOCK)
    results.run("late", "maze", [None])
    (method,) = results.methods().values()
    assert len(method.runs) == 3 and "too few episodes" in results.notes
    band = method.curve("maze")
    assert band.mean[[0, -1]].tolist() == [5, 9]
    band = method.aggregate(["coinrun", "maze"], STEPS)
    assert band.x[[0, -1]].tolist() == [1_998_848, 2_998_272]
    assert band.mean[[0, -1]] == pytest.approx([(0.2 + 0.4) / 2, (0.4 + 0.4) / 2])


def test_each_mode_has_its_own_section_and_ranking(results):
    for name, easy, hard in (("a", 9, 5), ("b", 6, 7)):
        results.run(name, "maze", [0, easy])
        results.rollout(results.run(name, "maze", [0, 0], mode="hard"), [hard])
    results.evaluation("c", [10], mode="hard")
    scores = {
        each.suffix: [(method.name, method.mean_score(["maze"])) for method in each.methods]
        for each in results.sections()
    }
    assert scores == {
        "-easy": [("a", 0.8), ("b", 0.2)],
        "-hard": [("c (judged)", 1), ("b", 0.5), ("a", 1 / 6)],
    }


def test_final_returns_come_from_the_best_source_that_all_runs_have(results):
    first = results.run("a", "maze", [0, 9], [0, 7])
    results.rollout(first, [1, 2])
    second = results.run("a", "maze", [0, 10], [0, 8])
    assert results.methods()["a"].returns("maze") == [7, 8]
    assert "This sets aside rollouts at temperature 1, in 1 of 2 runs" in results.notes
    results.rollout(second, [3], temperature=0.5)
    results.rollout(second, [3], repeat_penalty=1)
    assert results.methods()["a"].returns("maze") == [7, 8]
    results.rollout(second, [4])
    assert results.methods()["a"].returns("maze") == [1.5, 4]
    results.run("a", "coinrun", [0, 6])
    assert results.methods()["a"].returns("maze") == [9, 10]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"trained_steps": 999_424}, "did not play the run's last checkpoint"),
        ({"finished": -1}, "did not play the run's last checkpoint"),
        ({"episodes_wanted": 2}, "cut short"),
        ({"game": {"distribution_mode": "hard"}}, "differ from training's"),
        ({"game": {"env_name": "heist"}}, "differ from training's"),
        ({"game": {"num_levels": 1}}, "neither all levels nor the training levels"),
        ({"game": TRAINING_LEVELS}, ""),
    ],
)
def test_only_a_whole_rollout_of_the_result_on_all_levels_is_a_test(results, changes, why):
    results.rollout(results.run("a", "maze", [0, 9], levels=200), [1], **changes)
    method = results.methods()["a"]
    assert (method.returns("maze"), method.has_test_returns) == ([9], False)
    assert why in results.notes


def test_a_best_checkpoint_counts_if_it_was_played_after_training(results):
    run = results.run("a", "maze", [0, 9], rollout={"checkpoint": "best"})
    results.rollout(run, [1] * 9, trained_steps=999_424, finished=70)
    results.rollout(run, [2], trained_steps=999_424)
    method = results.methods()["a"]
    assert (method.returns("maze"), method.gap_source) == ([2], None)


def test_training_returns_are_labelled_and_ranked_after_test_returns(results):
    results.run("trained", "maze", [0, 10])
    results.run("tested", "maze", [0, 6], [0, 5])
    (section,) = results.sections()
    labels = [section.label(each, final=True) for each in section.methods]
    assert labels == ["tested", "trained (training returns)"]


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"ending": ("stopped", "interrupted")}, "it was interrupted"),
        ({"ending": ("learning", None)}, "it is still training"),
        ({"ending": None}, "it did not reach a limit"),
        ({"ending": CLOCK}, "the clock ended it at 999,424 steps"),
        ({"ending": None, "stop": {"time_total_s": 70}}, "the clock ended it"),
        (
            {"ending": ("stopped", "episode_reward_mean"), "stop": {"episode_reward_mean": 1}},
            "its stop.episode_reward_mean is smaller",
        ),
    ],
)
def test_a_run_that_was_cut_short_is_no_seed_of_a_finished_one(results, how, why):
    results.run("a", "maze", [0, 8])
    results.run("a", "maze", [0, 9], ending=None)  # Its metrics show that it reached the limit.
    short = results.run("a", "maze", [1], **how)
    method = results.methods()["a"]
    assert (method.returns("maze"), method.finished) == ([8, 9], True)
    assert f"{short.path} is left out: {why}" in results.notes


def test_the_clock_may_end_all_the_seeds_of_a_game_if_they_had_equal_time(results):
    results.run("a", "maze", [0, 8])
    for returns, seconds in (([0, 6], 200), ([7], 200), ([1], 100)):
        results.run("a", "coinrun", returns, ending=CLOCK, stop={"time_total_s": seconds})
    assert results.methods()["a"].returns("coinrun") == [6, 7]
    (section,) = results.sections()
    assert section.label(section.methods[0]) == "a (out of time on 1 game)"
    assert "a: the clock ended training on coinrun, but other games reached" in results.notes


def test_a_smaller_step_limit_is_another_method_and_unfinished_methods_say_so(results):
    results.run("a", "maze", [0, 9], stop={"timesteps_total": 8_000_000}, ending=("learning", None))
    results.run("a", "maze", [0, 6])
    (section,) = results.sections()
    labels = ["a (up to 2M steps)", "a (up to 8M steps) (unfinished)"]
    assert list(map(section.label, section.methods)) == labels
    assert "a (up to 8M steps): no run is finished (it is still training" in results.notes


def test_a_trial_that_a_sweep_stopped_early_is_unfinished(results):
    (trial,) = results.sweep("s", [0.1], method="asha")
    results.run("s", "maze", [0, 9], parent=trial)
    assert not results.methods()["s: lr=0.1"].finished


def test_the_judges_results_always_count_and_are_never_averaged_with_training(results):
    folder = results.evaluation("a", [8, 6, None])
    for seed, ending in enumerate([("stopped", "timesteps_total"), ("failed", "NaN"), CLOCK]):
        parent = folder.game("maze", seed) / "outputs/a"
        results.run("a", "maze", [0, 10], ending=ending, parent=parent)
    results.evaluation("crashed", [9], verdict=Verdict.CRASHED)
    methods = results.methods()
    assert methods["a (judged)"].returns("maze") == [8, 6]
    assert methods["a (judged)"].train_and_test("maze").gap == [2, 4]
    assert methods["crashed (judged)"].returns("maze") == [0]
    assert "the judge has no result for it yet" in results.notes


def test_a_judged_rollout_at_another_temperature_has_no_gap(results):
    parent = results.evaluation("a", [8]).game("maze", 0) / "outputs/a"
    results.run("a", "maze", [0, 10], rollout={"temperature": 0.5}, parent=parent)
    assert results.methods()["a (judged)"].gap_source is None


def test_a_gap_takes_the_best_pair_that_has_one_temperature(results):
    def gap():
        method = results.methods()["a"]
        result = method.train_and_test("maze")
        return result.train, result.test, method.gap_source and method.gap_source.temperature

    run = results.run("a", "maze", [8, 9], levels=200)
    results.rollout(run, [7], temperature=0.5)
    results.rollout(run, [3], TRAINING_LEVELS, temperature=0.25)
    results.rollout(run, [7], repeat_penalty=1)
    assert gap() == ([], [7], None)
    assert "no generalization gap. Roll out every run twice" in results.notes
    results.rollout(run, [6])
    assert gap() == ([9], [6], 1)
    metrics = run.path / "metrics.jsonl"
    test = '"evaluation": {"episode_reward_mean": 4}, "learner"'
    metrics.write_text(metrics.read_text().replace('"learner"', test, 1))
    assert gap() == ([8], [4], 1)
    results.rollout(run, [10], TRAINING_LEVELS, temperature=0.5)
    assert gap() == ([10], [7], 0.5)
    assert results.methods()["a"].gap(["maze"]) == pytest.approx((1, 0.4))


@pytest.mark.parametrize("config", [{"level_sampler": "plr"}, {"exploration_epsilon": 0.05}])
def test_biased_training_episodes_are_not_the_training_return(results, config):
    plr = {"levels": 200, "config": config}
    tests = {"episode_reward_mean": 6, "training_levels": {"episode_reward_mean": 9}}
    results.run("tested", "maze", [1, 2], rows=[{}, {"evaluation": tests}], **plr)
    results.rollout(results.run("untested", "maze", [1, 2], **plr), [6])
    methods = results.methods()
    assert methods["tested"].train_and_test("maze").gap == [3]
    assert np.unique(methods["tested"].curve("maze").mean).tolist() == [9]
    assert methods["untested"].gap_source is None
    assert "so training returns are from tests on uniformly drawn training levels" in results.notes


def test_an_agent_on_several_games_is_its_own_method_with_each_games_returns(results):
    def by_game(maze, coinrun):
        returns = {"maze": maze, "coinrun": coinrun}
        return {"games": {game: {"episode_reward_mean": each} for game, each in returns.items()}}

    row = by_game(9, 7) | {"evaluation": by_game(8, 5)}
    run = results.run("a", ["maze", "coinrun"], [0, 0], rows=[row, row])
    results.run("a", "maze", [0, 1])
    together, alone = results.methods().values()
    assert (together.name, alone.name) == ("a (2 games in one agent)", "a")
    assert [together.train_and_test(game).gap for game in ("maze", "coinrun")] == [[1], [2]]
    assert "steps count them all" in results.notes
    results.rollout(run, [3], {"env_name": "maze"})
    results.rollout(run, [4], {"env_name": "coinrun"})
    assert results.methods()[together.name].returns("coinrun") == [4]


def test_settings_separate_methods_but_null_keys_and_copies_do_not(results):
    results.run("a", "maze", [0, 9], record={"seed": 50})
    results.run("a", "maze", [0, 9], record={"seed": 50})
    results.run("a", "maze", [0, 8], config={"level_sampler": None})
    assert results.methods()["a"].returns("maze") == [9, 8]
    for time in (1, 2):
        weights = f"outputs/b/coinrun-20260101-00000{time}/checkpoints/step-1.npz"
        results.run("a", "maze", [0, 7], record={"weights_from": weights})
    results.run("a", "maze", [0, 6], config={"lr": 1})
    seeds = {name: len(each.runs) for name, each in results.methods().items()}
    assert seeds == {"a #1": 2, "a (fine-tuned)": 2, "a #2": 1}


def test_compared_methods_keep_their_names_and_order_unless_a_name_clashes(results):
    names = ["uniform", "PLR", "failed"]
    uniform, plr, _ = results.sweep("s", names, compare=dict.fromkeys(names))
    results.run("s", "maze", [0, 6], parent=uniform)
    results.run("s", "maze", [0, 9], parent=plr)
    assert list(results.methods()) == ["uniform", "PLR"]
    results.run("PLR", "maze", [0, 10])
    assert list(results.methods()) == ["uniform", "s: PLR", "PLR"]
    assert list(results.methods(order=["failed", "s: PLR"])) == ["s: PLR", "PLR", "uniform"]


def test_methods_are_renamed_and_ordered(results):
    for name, value in (("lr=1", 9), ("b", 8), ("c", 7)):
        results.run(name, "maze", [0, value])
    assert list(results.methods(renames=["lr=1=x=y", "c=C"], order=["C"])) == ["C", "x=y", "b"]
    assert list(results.methods(renames=["b=c", "c=b"])) == ["lr=1", "c", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"renames": ["x=y"]}, "--name x=y: expected OLD=NEW"),
        ({"renames": ["a="]}, "the new name is empty"),
        ({"renames": ["a=x", "a=y"]}, "'a' is renamed twice"),
        ({"renames": ["a=b"]}, "two methods would be named 'b'"),
        ({"order": ["x"]}, "no method is named 'x'"),
        ({"order": ["a", "a"]}, "'a' is listed twice"),
    ],
)
def test_a_bad_name_is_refused_with_a_list_of_the_methods(results, options, message):
    results.run("a", "maze", [0, 9])
    results.run("b", "maze", [0, 9])
    with pytest.raises(InputError, match=f"{message}.*The methods are:\n  a\n  b"):
        results.sections(**options)
