"""`score` and `compare` take runs, sweeps and evaluations, and never mix unlike results."""

import json
import re
import shutil

import pytest

from evaluator.judging.folder import EvaluationFolder
from procgen_kit.results.run_loader import RunLoader

USUAL_WINDOW = {"metrics_num_episodes_for_smoothing": 100}


@pytest.fixture
def compare(cli):
    def run(a, b):
        status, printed = cli("compare", a, b, "--json")
        assert status == 0, printed
        return json.loads(printed)

    return run


def runs(results, name, returns, parent=None, **options):
    parent = parent or results.path / name
    for each in returns:
        results.rollout(results.run(name, "maze", [0, 0], parent=parent, **options), [each])
    return parent


def test_any_two_kinds_of_result_are_compared_by_their_runs(results, compare, cli):
    plain = runs(results, "plain", [5, 5.1, 5.2])
    judged = results.evaluation("judged", [9, 9.1, 9.2, None]).path
    (trial,) = results.sweep("sweep", [0.1])
    runs(results, "sweep", [5.3, 4.8, 5.2], trial)
    report = compare(plain, judged)
    assert report["verdict"] == "better" and report["difference"] == pytest.approx(0.8)
    assert 0.7 < report["low"] < 0.8 < report["high"] < 0.9
    assert compare(judged, results.path / "sweep")["verdict"] == "worse"
    assert compare(plain, results.path / "sweep")["verdict"] == "undecided"
    assert "Verdict: better. B is better than A." in cli("compare", plain, judged)[1]


def test_two_stored_runs_of_one_recipe_are_not_separated(compare, root):
    stored = root / "benchmarks/results"
    report = compare(stored / "cpu-8m/starpilot", stored / "cpu-repeats/8m-starpilot")
    assert report["difference"] == pytest.approx(-0.148, abs=5e-4)
    assert (report["verdict"], report["low"], report["high"]) == ("undecided", None, None)


def test_unfinished_training_gets_no_verdict(results, compare):
    a = runs(results, "a", [5, 5.1, 5.2])
    b = runs(results, "b", [9, 9.1, 9.2], ending=("learning", None))
    assert (compare(a, b)["verdict"], compare(a, b)["low"]) == ("undecided", None)


def test_the_best_of_a_sweep_is_compared_with_a_wider_interval(results, compare):
    a = runs(results, "a", [5, 6, 7])
    for trial, returns in zip(results.sweep("s", [1, 2]), ([7, 8, 9], [1, 2, 3]), strict=True):
        runs(results, "s", returns, trial)
    best, alone = compare(a, results.path / "s"), compare(a, results.path / "s/runs/trial-000")
    assert best["b"] == "s: lr=1" and best["difference"] == alone["difference"]
    assert best["low"] < alone["low"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 200}, "on all levels and .* on 200 levels"),
        ({"env": {"use_backgrounds": False}}, "with use_backgrounds: false"),
        ({"stop": {"timesteps_total": 1_000_000}, "train": [9]}, "for 2M steps and .* 1M steps"),
    ],
)
def test_unlike_tasks_are_not_compared_or_ranked_by_score(results, cli, options, message):
    results.run("a", "maze", [0, 6], parent=results.path / "a")
    options = {"train": [0, 9]} | options
    results.run("b", "maze", parent=results.path / "b", **options)
    status, printed = cli("compare", results.path / "a", results.path / "b")
    assert status == 2 and re.search(message, printed)
    (section,) = results.sections()
    assert [each.name for each in section.methods] == ["a", "b"]
    assert section.label(section.methods[1]) != "b" and "are ranked by score" in results.notes


def test_training_returns_are_not_compared_with_a_rollouts(results, cli):
    results.run("a", "maze", [0, 6], parent=results.path / "a")
    status, printed = cli("compare", results.path / "a", runs(results, "b", [6]))
    assert status == 2 and "has only training returns" in printed


def test_score_on_a_sweep_keeps_its_trials_apart_and_ignores_its_snapshot(results, cli, root):
    for trial, returns in zip(results.sweep("s", [1, 2]), ([6, 8], [10, 10]), strict=True):
        runs(results, "s", returns, trial)
    shutil.copytree(root / "benchmarks/results/cpu-unjudged", results.path / "s/snapshots/1/kept")
    lines = [" ".join(line.split()) for line in cli("score", results.path / "s")[1].splitlines()]
    assert [line for line in lines if line.startswith(("s:", "maze", "starpilot"))] == [
        "s: lr=1, trained on all levels",
        "maze 1,998,848 2 7.00 ± 1.00 0.400 ± 0.200 2",
        "s: lr=2, trained on all levels",
        "maze 1,998,848 2 10.00 ± 0.00 1.000 ± 0.000 2",
    ]


def test_score_keeps_the_trials_rollouts_on_their_training_levels_apart(cli, root):
    printed = cli("score", root / "benchmarks/results/plr")[1]
    means = [line.split()[-1] for line in printed.splitlines() if line.startswith("mean")]
    assert means == ["0.561", "0.548", "0.617", "0.652"]


def test_a_quick_rollout_displaces_no_better_evidence(results):
    run = results.run("a", "maze", [0, 6], config=USUAL_WINDOW)
    results.rollout(run, [10] * 5)
    assert results.methods()["a"].returns("maze") == [6]
    assert "only a few episodes is set aside" in results.notes
    results.rollout(run, [7] * 1000)
    results.rollout(run, [8] * 100)
    assert results.methods()["a"].returns("maze") == [7]


def test_a_seed_that_diverged_counts_at_the_minimum_return(results):
    runs(results, "a", [8, 9])
    results.run("a", "maze", [7], ending=("failed", "NaN or infinity in total_loss"))
    results.run("a", "maze", [], ending=("failed", "NaN or infinity in the weights"))
    results.run("a", "maze", [], ending=("failed", "No space left on device"))
    assert results.methods()["a"].returns("maze") == [8, 9, 0, 0]
    results.run("b", "maze", [7], ending=("failed", "NaN or infinity in total_loss"))
    assert results.methods()["b"].returns("maze") == [0]


def test_other_code_and_restored_runs_are_not_seeds_of_a_method(results):
    for code in ("aaaaaa", "aaaaaa", "bbbbbb"):
        results.run("a", "maze", [0, 6], record={"code_sha256": code})
    results.run("a", "maze", [0, 9], record={"started_from": "/x/a/maze-1/checkpoints/step-1.npz"})
    seeds = {name: len(each.runs) for name, each in results.methods().items()}
    assert seeds == {"a (code aaaaaa)": 2, "a (code bbbbbb)": 1, "a (restored)": 1}


def test_a_run_remembers_its_restore_and_its_code_through_a_resume(train):
    first = train().spec.run
    restored = train("stop.timesteps_total=320", restore=first.path).spec.run
    resumed = train("stop.timesteps_total=384", resume=True).spec.run
    assert resumed == restored and resumed.restored_from() == str(first.checkpoints()[-1])
    assert first.restored_from() is None
    assert first.record()["code_sha256"] == resumed.record()["code_sha256"] is not None
    resumed.write_record(resumed.record() | {"code_sha256": "before an edit"})
    mixed = train("stop.timesteps_total=448", resume=True).spec.run.record()["code_sha256"]
    assert mixed == f"before an edit+{first.record()['code_sha256']}"


def test_a_run_that_two_evaluations_share_counts_once(results):
    folder = results.evaluation("a", [6, 8])
    copy = EvaluationFolder(shutil.copytree(folder.path, results.path / "copy"))
    (runs,) = RunLoader([folder.path, copy.path]).methods.values()
    assert [run.seed for run in runs] == [0, 1]


def test_sequential_levels_have_no_generalization_gap(results):
    results.run("a", "maze", [0, 30], [0, 6], env={"use_sequential_levels": True})
    assert results.methods()["a"].gap_source is None


def test_old_metrics_are_read_only_from_where_they_are_unbiased(results):
    rows = [{"version": 1, "balanced_reward_mean": each} for each in (None, 5)]
    results.run("a", "maze", [10, 5], rows=rows)
    results.run("b", "maze", [10, 5], config={"num_envs_per_env_runner": 2048})
    assert [m.runs[0].train[:, 2].tolist() for m in results.methods().values()] == [[5], [5]]
