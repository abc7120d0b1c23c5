"""Sweeps that compare named methods, and the `study` command."""

import csv
import re
import shlex

import pytest

from procgen_kit.cli import study, sweep
from procgen_kit.cli.main import command_line
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sweeps.record import RunOutcome, StageResult, Sweep, TrialRecord
from procgen_kit.sweeps.record import write_best_experiment as write_best


@pytest.fixture
def plan_of(tiny, registry, root):
    """`plan_of("study", flags)` is the plan and the trials that the command would run."""

    def make(command, flags=""):
        options = command_line().parse_args([command, str(tiny), *shlex.split(flags)])
        options.submission = root
        if command == "sweep":
            return sweep.chosen_plan(options, registry)
        return sweep.chosen_plan(options, registry, lambda d: study.with_protocol(d, options))

    return make


def test_each_method_sets_only_its_own_keys_and_is_crossed_with_a_grid(plan_of, tiny):
    methods = "{PPO: null, small: {config.lr: 1e-4, config: {model.max_seq_len: 8}}}"
    tiny.write_text(
        f"{tiny.read_text()}    lr_schedule: [[0, 1e-3], [256, 0]]\n  sweep: {{compare: {methods}}}"
    )
    _, trials = plan_of("sweep", "--set 'config.gamma={grid_search: [0.9, 0.99]}'")
    found = [(t.config.lr_schedule, t.config.model.max_seq_len, t.config.gamma) for t in trials]
    schedule = ((0, 1e-3), (256, 0))
    assert found == [(schedule, 32, 0.9), (schedule, 32, 0.99), (None, 8, 0.9), (None, 8, 0.99)]
    assert trials[-1].config.lr == 1e-4


def test_a_method_s_value_replaces_the_file_s_as_it_would_with_set(plan_of):
    change = "'config.model.custom_model_config={channels: [8]}'"
    _, (compared,) = plan_of("sweep", f"--compare a {change}")
    assert compared.config == plan_of("sweep", f"--set {change}")[1][0].config


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--compare config.lr=1", "give a new name and then KEY=VALUE"),
        ("--compare a --compare a config.lr=1", "give a new name"),
        ("--compare a config.gama=1", "--compare.*Did you mean 'gamma'"),
        ("--compare a --compare b config.num_epochs=2", "a and b are the same experiment"),
        ("--compare a config.seed=1", "all methods share config.seed"),
        ("--compare a 'config.lr={choice: [1, 2]}'", "Add a method for each"),
        ("--compare a config.lr=1 --set 'config.lr={choice: [1, 2]}'", "also has a search space"),
        ("--compare a --compare b config.evaluation_interval=1", "only some methods have tests"),
        ("--compare a --compare b config.lr=1 --method asha", "asha would stop"),
        ("--games maze,bigfish --compare a config.env_config.distribution_mode=memory", "bigfish"),
    ],
)
def test_a_comparison_that_cannot_be_run_is_refused(cli, tiny, flags, message):
    status, printed = cli("sweep", tiny, "--dry-run", "--speed=1", *shlex.split(flags))
    assert status == 2 and re.search(message, printed), printed


def test_easy_and_hard_are_not_ranked(plan_of, tmp_path, registry, root):
    hard = "--compare easy --compare hard config.env_config.distribution_mode=hard"
    plan, _ = plan_of("sweep", hard)
    record = Sweep.begin(tmp_path, plan, root, None)
    for number, point in enumerate(plan.points()):
        runs = {"starpilot-0": RunOutcome(steps=256, score=number)}
        results = [StageResult(point=point, came_from=(name := f"trial-00{number}"), runs=runs)]
        record.trials[name] = TrialRecord(point=point, results=results, ended=True)
    assert [record.label(name) for name in record.ranked()] == ["easy", "hard"]
    assert write_best(record, registry) is None


def test_the_protocol_replaces_the_file_s_keys_and_flags_replace_the_protocol(
    plan_of, tiny, capsys
):
    tiny.write_text(f"{tiny.read_text()}  rollout: {{temperature: 0.3}}\n")
    plan, (trial,) = plan_of("study")
    game, config = trial.config.env_config, trial.config
    assert (game.distribution_mode, game.num_levels, trial.rollout.temperature) == ("easy", 200, 1)
    assert (trial.stop.timesteps_total, config.evaluation_interval_steps) == (25e6, 1e6)
    assert (len(plan.pairs), plan.sweep.episodes) == (16 * 3, 1000)
    assert "rollout.temperature (0.3 → 1.0)" in capsys.readouterr().out

    flags = "--games maze --seeds 1 --levels 500 --set config.env_config.distribution_mode=hard"
    plan, (trial,) = plan_of("study", flags)
    game = trial.config.env_config
    assert (plan.pairs, game.distribution_mode, game.num_levels) == ([("maze", 0)], "hard", 500)

    tiny.write_text(tiny.read_text().replace("starpilot", "bigfish+maze"))
    plan, (trial,) = plan_of("study", "--set stop.timesteps_total=1e6")
    assert (plan.sweep.games, trial.config.evaluation_interval_steps) == (("bigfish+maze",), 40_000)


@pytest.mark.slow
def test_a_study_goes_from_one_command_to_the_table(submission):
    flags = """--games leaper --seeds 1 --steps 512 --tests 2 --levels 5 --episodes 4 --out study
        --set config.evaluation_duration=2
        --compare uniform --compare PLR config.level_sampler=plr"""
    status, printed = submission.run_warm("study", *flags.split())
    assert status == 0 and "2 runs of 2 methods" in printed, printed
    for run in submission.path.glob("study/runs/*/*"):
        tests = [row["timesteps_total"] for row in read_metrics(run) if "evaluation" in row]
        assert tests == [256, 512]
    (report,) = submission.path.glob("study/reports/*")
    with (report / "generalization.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["game"] == "leaper"]
    assert [(row["method"], row["steps"]) for row in rows] == [("uniform", "512"), ("PLR", "512")]
    for row in rows:
        assert row["source"].startswith("rollouts on the training levels and on all levels")
        assert float(row["gap_mean"]) == float(row["train_mean"]) - float(row["test_mean"])
