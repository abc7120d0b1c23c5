"""Whole sweeps, by the real command, on real games."""

import json
import signal

import pytest

from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sweeps.record import Sweep

pytestmark = pytest.mark.slow
LR = "--set=config.lr={loguniform: [1e-4, 1e-2]}"


def results_in(folder):
    return (
        [r for t in Sweep.read(folder).trials.values() for r in t.results]
        if (folder / "sweep.json").exists()
        else []
    )


def test_a_grid_is_killed_and_resumed_and_its_failed_trial_costs_no_other(
    submission, wait_for, cli
):
    submission.write("envs/fussy.py", FUSSY)
    command = [
        *("--train", "--set=sweep={games: [starpilot, bigfish], seeds: 2}"),
        "--set=config.wrappers=[fussy: {fails: {grid_search: [false, true]}}]",
    ]
    first = submission.start(*command)
    ended = wait_for(
        lambda: list(submission.path.glob("outputs/tiny/sweep-*/runs/*/*/outcome.json"))
    )
    first.send_signal(signal.SIGKILL)
    wait_for(lambda: not submission.survivors())
    stamp, folder = ended[0].stat().st_mtime_ns, ended[0].parents[3]
    assert not Sweep.read(folder).is_finished

    status, printed = submission.run_warm(*command)
    assert status == 1 and "2 settings × 2 games × 2 seeds = 8 runs" in printed, printed
    assert "trial-001 failed on bigfish-1: envs/fussy.py:9: ValueError: not this one" in printed
    assert ended[0].stat().st_mtime_ns == stamp or json.loads(ended[0].read_text())["failure"]
    good, bad = results_in(folder)
    for run in folder.glob("runs/*/*"):
        if run != folder / "runs/trial-001/bigfish-1":
            assert [row["timesteps_total"] for row in read_metrics(run)] == [64, 128, 192, 256]
    assert good.score == pytest.approx(sum(each.score for each in good.runs.values()) / 4)
    assert bad.score is None
    assert submission.run_warm("validate", folder / "best.yaml")[0] == 0
    assert "fails: false" in (folder / "best.yaml").read_text()
    status, printed = cli("report", folder)
    assert status == 0 and "methods" in printed, printed


def test_a_schedule_by_budget_spans_all_of_a_runs_stages(submission):
    status, printed = submission.run_warm(
        "--train",
        "--set=sweep={method: asha, stages: 2, samples: 2}",
        "--set=config.gamma={uniform: [0.9, 1]}",
        "--set=config.schedule_by=budget",
        "--set=config.lr_schedule=[[0, 1e-3], [1, 0]]",
    )
    assert status == 0, printed
    runs = map(read_metrics, submission.path.glob("outputs/tiny/sweep-*/runs/*/*"))
    rates = [row["learner"]["cur_lr"] for row in max(runs, key=len)]
    assert rates == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


@pytest.mark.parametrize("method", ["asha", "pbt"])
def test_ppg_s_replay_spans_the_stages_and_is_deleted_at_the_end(submission, method):
    status, printed = submission.run_warm(
        "--train",
        f"--set=sweep={{method: {method}, stages: 4, samples: 2}}",
        "--set=config.gamma={uniform: [0.9, 1]}",
        *("--set=run=BatchedPPG", "--set=config.aux_interval=3", "--set=config.aux_epochs=1"),
    )
    assert status == 0, printed
    runs = map(read_metrics, submission.path.glob("outputs/tiny/sweep-*/runs/*/*"))
    assert [row["learner"].get("aux_batches") for row in max(runs, key=len)] == [
        None,
        None,
        3,
        None,
    ]
    assert list(submission.path.glob("outputs/**/replay/*.npz")) == []


FUSSY = """\
import os

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedWrapper

class Fussy(BatchedWrapper):
    def __init__(self, env, fails: bool):
        if fails and "bigfish-1" in os.readlink("/proc/self/fd/1"):
            raise ValueError("not this one")
        super().__init__(env)

register_wrapper("fussy", Fussy)
"""


ONE_ACTION = """\
import numpy as np

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedWrapper

class OneAction(BatchedWrapper):
    instances = 0

    def __init__(self, env, action: int):
        super().__init__(env)
        self.action = action
        OneAction.instances += env.num_envs == 4  # Training's envs, not those that score a stage.
        assert OneAction.instances == 1, "an earlier stage's state is still in this process"

    def step(self, actions):
        return self.env.step(np.full_like(actions, self.action))

register_wrapper("one_action", OneAction)
"""


def stages_of_each_trial(submission, *flags):
    status, printed = submission.run_warm(
        "sweep", LR, "--set=sweep.stages=3", "--out=sweep", *flags
    )
    assert status == 0, printed
    sweep = Sweep.read(submission.path / "sweep")
    assert sweep.is_finished and len(sweep.trials[sweep.ranked()[0]].results) == 3
    for name, trial in sweep.trials.items():
        rows = read_metrics(sweep.path / f"runs/{name}/starpilot-1")
        assert rows[-1]["learner"]["cur_lr"] == trial.point["config.lr"]
    return [len(trial.results) for trial in sweep.trials.values()]


def test_asha_stops_the_trials_that_score_less_than_an_earlier_one(submission):
    submission.write("envs/one_action.py", ONE_ACTION)
    # The first trial fires, and so scores. The others only move.
    actions = "--set=config.wrappers=[one_action: {action: {grid_search: [9, 4, 5]}}]"
    in_order = "--set=sweep.cpus_per_run=1000"
    flags = ("--method=asha", "--samples=1", "--set=stop.timesteps_total=1536")
    assert stages_of_each_trial(submission, actions, in_order, *flags) == [3, 1, 1]


def test_bohb_stops_poor_trials_early(submission):
    flags = ("--method=bohb", "--samples=3", "--set=stop.timesteps_total=768")
    stages = stages_of_each_trial(submission, *flags)
    assert len(stages) == 3 and min(stages) < 3


def test_a_stage_killed_on_import_and_then_in_training_continues_each_time(submission, tmp_path):
    submission.write("algorithms/dies.py", DIES_ONCE.format(marker=str(tmp_path / "died")))
    status, printed = submission.run_warm(
        "sweep", "--set=config.callbacks=dies_once", "--out=sweep"
    )
    assert status == 0 and len(list(tmp_path.glob("died*"))) == 2, printed
    run = RunFolder(submission.path / "sweep/runs/trial-000/starpilot-1")
    assert run.record()["started_from"].endswith("step-000000064.npz")
    assert [row["timesteps_total"] for row in read_metrics(run.path)] == [64, 128, 192, 256]


DIES_ONCE = """\
import os
from pathlib import Path

from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.runs.callbacks import Callbacks

if "/runs/" in os.readlink("/proc/self/fd/1") and not Path({marker!r} + "-on-import").exists():
    Path({marker!r} + "-on-import").touch()
    os.kill(os.getpid(), 9)

class DiesOnce(Callbacks):
    def on_result(self, result):
        if result["training_iteration"] == 2 and not Path({marker!r}).exists():
            Path({marker!r}).touch()
            os.kill(os.getpid(), 9)

register_callbacks("dies_once", DiesOnce)
"""


def test_after_an_exploit_the_optimiser_has_the_mutated_rate_also_across_a_kill(
    submission, wait_for
):
    command = ["sweep", LR, "--method=pbt", "--samples=2", "--set=sweep.stages=3", "--out=sweep"]
    command += ["--set=stop.timesteps_total=384"]
    folder, first = submission.path / "sweep", submission.start(*command)
    wait_for(lambda: len(results_in(folder)) >= 3 or first.poll() is not None)
    first.send_signal(signal.SIGKILL)
    wait_for(lambda: not submission.survivors())
    status, printed = submission.run_warm(*command)
    assert status == 0, printed

    trials = Sweep.read(folder).trials
    ((name, last),) = [(n, t.results[2]) for n, t in trials.items() if t.results[2].came_from != n]
    donor = trials[last.came_from].results[1].point["config.lr"]
    own, donors = (read_metrics(folder / f"runs/{n}/starpilot-1") for n in (name, last.came_from))
    assert own[:4] == donors[:4] and len(own) == 6  # The earlier rows were copied from the donor.
    assert [row["learner"]["cur_lr"] for row in own[3:]] == [donor, *[last.point["config.lr"]] * 2]
    assert last.point["config.lr"] != donor
    assert submission.run_warm("validate", folder / "best.yaml")[0] == 0


def test_weights_and_biases_gets_metrics_and_a_video_offline(submission):
    status, printed = submission.run(
        "--train",
        "--debug",
        "--set=wandb.project=mine",
        "--set=stop.timesteps_total=1024",
        WANDB_MODE="offline",
    )
    assert status == 0, printed
    (log,) = submission.path.glob("outputs/tiny/*/wandb/offline-run-*/*.wandb")
    assert b"learner/cur_lr" in log.read_bytes() and list(
        log.parent.glob("files/media/videos/*.mp4")
    )
