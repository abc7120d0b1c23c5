"""Planning a sweep: its trials, its resources, and the errors raised before any run starts."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from evaluator.documents.errors import InputError
from procgen_kit.cli.sweep import sweep_folder
from procgen_kit.cluster.nodes import Node
from procgen_kit.experiment.file import read_experiment, with_overrides
from procgen_kit.experiment.space import SearchSpace
from procgen_kit.reports.sweeps import sweep_report
from procgen_kit.sweeps import gpus
from procgen_kit.sweeps.packing import pack_runs
from procgen_kit.sweeps.plan import SweepPlan, make_plan
from procgen_kit.sweeps.record import (
    RunOutcome,
    StageResult,
    Sweep,
    TrialRecord,
    write_best_experiment,
)

LR = "config.lr={loguniform: [1e-4, 1e-2]}"
PBT = (LR, "sweep={method: pbt, samples: 2, stages: 3}")


@pytest.fixture
def plan_from(tiny, registry):
    def make(*overrides):
        _, name, document = read_experiment(tiny)
        return make_plan(name, with_overrides(document, overrides), registry)[0]

    return make


def test_samples_are_crossed_with_the_grid_and_are_the_same_each_time(plan_from):
    keys = (LR, "config.gamma={Grid_Search: [0.9, 0.99]}", "config.num_epochs={randint: [1, 2]}")
    plan = plan_from(*keys, "sweep={samples: 10, games: 'BigFish, maze', seeds: 3}")
    settings = [plan.hyperparameters(point) for point in plan.points()]
    assert [each["config.gamma"] for each in settings] == [0.9, 0.99] * 10
    assert len({each["config.lr"] for each in settings if 1e-4 <= each["config.lr"] <= 1e-2}) == 10
    assert {each["config.num_epochs"] for each in settings} == {1, 2}
    assert plan.pairs == [(game, seed) for game in ("bigfish", "maze") for seed in range(3)]
    assert list(plan.points()) == list(plan.points())


def test_a_grid_of_games_or_seeds_makes_no_further_trials(plan_from):
    plan = plan_from(
        "config.env_config.env_name={grid_search: [maze, miner]}",
        "config.seed={grid_search: [4, 5]}",
    )
    assert (plan.num_trials, plan.sweep.games, plan.sweep.seeds) == (1, ("maze", "miner"), (4, 5))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["config.lr={loguniform: [0, 1]}"], "both above 0"),
        (["config.lr={uniform: [1]}"], "two numbers"),
        (["config.lr={grid_search: 3}"], "a list of values"),
        (["config.gamma={grid_search: [0.9, 2]}"], "gamma should be less than or equal to 1"),
        (["sweep.games=[maze, mazee]"], "Did you mean 'maze'"),
        (["sweep.seeds=0"], "seeds should be a count"),
        (["sweep.method=asha"], "two or more trials that differ"),
        ([LR, "sweep.method=asha"], "each stage has 28 steps, and a batch is 64"),
        ([LR, "sweep.samples=1e9"], "Ask for fewer"),
        ([*PBT, "config.lr_schedule=[[0, 1]]"], "PBT makes its own schedule of lr"),
        ([*PBT, "config.optimizer={choice: [adam, muon]}"], "cannot change within a run"),
    ],
)
def test_an_invalid_sweep_is_refused(plan_from, overrides, message):
    with pytest.raises(InputError, match=message):
        plan_from(*overrides)


def test_the_shipped_sweeps_are_valid(cli, root):
    for file in root.glob("experiments/sweeps/*.yaml"):
        status, printed = cli("validate", file)
        assert status == 0 and " runs" in printed, printed


@pytest.mark.parametrize(
    ("nodes", "seeds", "expected"),
    [
        ([Node(2, 0, 16)], 8, (1, 0, 2)),
        ([Node(16, 0, 64)], 2, (8, 0, 2)),
        ([Node(16, 0, 8)], 8, (5, 0, 3)),  # Memory limits the number of runs.
        ([Node(16, 1, 64)], 8, (4, 0.25, 4)),
        ([Node(0, 0, 16), Node(4, 1, 16), Node(4, 1, 16)], 2, (4, 1, 2)),
        ([Node(16, 1, 64, gpu_memory_gib=7.5)], 8, (8, 0.5, 2)),
        ([Node(16, 1, 64, gpu_memory_gib=2)], 8, (16, 1, 1)),
        ([Node(16, 1, 64, gpu_memory_gib=80)], 6, (2, 0.1666, 6)),
    ],
)
def test_runs_are_packed_onto_the_available_nodes(plan_from, nodes, seeds, expected):
    assert pack_runs(plan_from(f"sweep.seeds={seeds}"), nodes, lambda: 3) == expected


def test_runs_that_use_no_gpu_reserve_none(plan_from, experiment_from, registry):
    nodes, without_gpu = [Node(16, 1, 64)], [experiment_from("config.num_gpus=0")]
    estimator = gpus.gpu_memory_estimator(without_gpu, registry, print)
    assert pack_runs(plan_from("sweep.seeds=8"), nodes, estimator) == (2, 0, 8)
    assert pack_runs(plan_from("sweep={seeds: 8, gpus_per_run: 0}"), nodes, lambda: 3) == (2, 0, 8)


@pytest.mark.slow
def test_a_sweep_runs_its_kernel_in_another_process(cli, tiny, nvml, emulated_gpu):
    nvml()  # The other process has no emulated GPU, so it cannot use this one.
    printed = cli("sweep", tiny, "--set=config.num_gpus=auto", "--dry-run", "--speed=1")[1]
    assert "cannot use the Tesla T4" in printed and not emulated_gpu.initialised


@pytest.mark.slow
def test_the_largest_trial_and_the_free_memory_decide_the_runs_on_a_gpu(
    cli, tiny, nvml, emulated_gpu, monkeypatch
):
    def share(sizes):
        search = f"--set=config.model.custom_model_config.hidden_size={{grid_search: {sizes}}}"
        flags = ("--seeds=4", "--set=config.num_gpus=auto", "--dry-run", "--speed=1")
        return re.search(r"and (\S+) of a GPU", cli("sweep", tiny, search, *flags)[1])[1]

    nvml({"memory.used": 15360 - 1300})
    monkeypatch.setattr(gpus, "supervise", lambda check, start_method: check())
    assert (share([16]), share([4096, 16])) == ("0.5", "1")


def test_a_dry_run_lists_the_runs_with_their_hours_and_writes_nothing(cli, tiny, tmp_path):
    flags = ("--games=maze,miner", "--seeds=2", "--set=config.num_epochs={grid_search: [1, 3]}")
    status, printed = cli(
        "sweep", tiny, *flags, "--dry-run", "--speed=100", "--set=stop.timesteps_total=72e4"
    )
    assert status == 0 and printed.count(" 2.00 ") == 8 and "16.0 hours of runs" in printed
    status, printed = cli("sweep", tiny, *flags, "--dry-run", "--set=stop.timesteps_total=1e9")
    assert status == 0 and "from two short batches" in printed and " 0.00 " not in printed
    assert not (tmp_path / "outputs").exists()


def pbt_sweep(plan, path, table):
    """Build a PBT sweep. `table` maps each trial to its (lr, donor trial, score) at each stage."""

    def result(stage, lr, came_from, score):
        outcome = RunOutcome(steps=64 * stage, score=score, failure="no" if score is None else None)
        return StageResult(
            point={"config.lr": lr}, came_from=came_from, runs={"starpilot-1": outcome}
        )

    results = {
        name: [result(i, *row) for i, row in enumerate(rows, 1)] for name, rows in table.items()
    }
    return Sweep(
        path,
        plan,
        {
            name: TrialRecord(point=stages[0].point, results=stages)
            for name, stages in results.items()
        },
    )


def test_the_best_pbt_trial_is_saved_with_its_ancestors_values_as_a_schedule(
    plan_from, registry, tmp_path
):
    table = {
        "a": [(1e-3, "a", 0.1), (4e-3, "b", 0.3), (4e-3, "a", 0.5)],
        "b": [(5e-3, "b", 0.2), (5e-3, "b", 0.2), (3.2e-3, "a", 0.6)],
    }
    path = write_best_experiment(pbt_sweep(plan_from(*PBT), tmp_path, table), registry)
    config = yaml.safe_load(path.read_text())["tiny"]["config"]
    assert config["lr_schedule"] == [[0, 5e-3], [63, 5e-3], [64, 4e-3], [127, 4e-3], [128, 3.2e-3]]
    assert "lr" not in config


def test_the_best_trial_names_a_game_even_if_a_search_space_covers_env_config(
    plan_from, registry, tmp_path
):
    plan = plan_from("sweep.games=[maze]", "config.env_config={grid_search: [{num_levels: 5}]}")
    runs = {"maze-1": RunOutcome(steps=256, score=0.1, failure=None)}
    result = StageResult(point=next(plan.points()), came_from="a", runs=runs)
    sweep = Sweep(tmp_path, plan, {"a": TrialRecord(point=result.point, results=[result])})
    config = yaml.safe_load(write_best_experiment(sweep, registry).read_text())["tiny"]["config"]
    assert config["env_config"] == {"num_levels": 5, "env_name": "maze"} and "seed" not in config


def test_pbt_resumes_from_the_last_stage_that_every_trial_completed(plan_from, root, tmp_path):
    table = {"a": [(1e-3, "a", 0.1), (1e-3, "a", 0.2)], "b": [(1e-3, "b", None)]}
    pbt_sweep(plan := plan_from(*PBT), tmp_path, table).write()
    assert [
        len(each.results) for each in Sweep.begin(tmp_path, plan, root, None).trials.values()
    ] == [1, 1]
    with pytest.raises(InputError, match="holds another sweep"):
        Sweep.begin(tmp_path, plan_from(LR), root, None)


def test_a_sweep_is_never_continued_with_other_code(submission, tiny, registry, tmp_path):
    plan, _ = make_plan("tiny", read_experiment(tiny).document, registry)
    options = argparse.Namespace(out=None, local_dir=tmp_path / "runs", submission=submission.path)

    def edit(name, text):
        with (submission.path / name).open("a") as file:
            file.write(text)

    Sweep.claim(first := sweep_folder(options, plan))
    Sweep.begin(first, plan, submission.path, None)
    edit("models/impala_cnn_torch.py", "fixed = True\n")  # Nothing has been trained yet.
    sweep = Sweep.begin(first, plan, submission.path, None)
    assert "fixed" in (sweep.snapshot / "models/impala_cnn_torch.py").read_text()
    (checkpoints := first / "runs/trial-000/starpilot-1/checkpoints").mkdir(parents=True)
    (checkpoints / "step-1.npz").touch()
    edit("models/impala_cnn_torch.py", "# A comment.\n")
    edit("models/nature_cnn.py", "unused = True\n")
    assert sweep_folder(options, plan) == first
    edit("models/impala_cnn_torch.py", "changed = True\n")
    assert sweep_folder(options, plan).name == f"{first.name}-2"
    for _ in range(2):
        with pytest.raises(InputError, match="trained by code that has changed since"):
            Sweep.begin(first, plan, submission.path, None)
        replace(sweep, code_sha256=None).write()  # As version 1 stored it.


@pytest.mark.parametrize(
    ("seeds", "gain", "expected"),
    [(1, 0.5, "may be within"), (3, 0.01, "is within"), (3, 0.5, "is more than")],
)
def test_a_sweep_says_whether_its_best_trial_leads_by_more_than_noise(seeds, gain, expected):
    space = {"config.lr": SearchSpace("grid_search", [1, 2])}
    plan = SweepPlan(name="s", experiment={}, space=space, sweep={})
    trials = {}
    for i, point in enumerate(plan.points()):
        runs = {f"maze-{s}": RunOutcome(score=0.02 * s + gain * i) for s in range(seeds)}
        result = StageResult(point=point, came_from="", runs=runs)
        trials[f"trial-{i}"] = TrialRecord(point=point, results=(result,))
    *_, lead = sweep_report(Sweep(Path(), plan, trials))
    assert lead.startswith("trial-1 leads trial-0") and f"which {expected} the noise" in lead
