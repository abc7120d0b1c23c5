"""What users stored with a release still opens.

freeze.py made each archive with the release's own commands.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from evaluator.grader.folder import GraderFolder
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.results import JUDGE_VERSION
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sweeps.record import Sweep
from procgen_kit.sweeps.stage_task import StageTask, stored_outcome

ARCHIVES = {n: Path(__file__).with_name(f"version-{n}.tar.xz") for n in (1, 2)}
since_version_2 = pytest.mark.parametrize("stored", [2], indirect=True)
SWEEP = ("sweep", "--set=sweep.cpus_per_run=1")


@pytest.fixture(params=ARCHIVES)
def stored(tmp_path, root, request):
    """The archive's files, as if the release had written them here and then been upgraded."""
    folder = tmp_path / "stored"
    with tarfile.open(ARCHIVES[request.param]) as archive:
        archive.extractall(folder, filter="data")
    paths = {"@FOLDER@": folder, "@KIT@": root, "@PYTHON@": sys.executable}
    for file in [*folder.rglob("*.json"), *folder.glob("grader/hooks/*")]:
        text = file.read_text()
        for placeholder, path in paths.items():
            text = text.replace(placeholder, str(path))
        file.write_text(text)
    return folder


@pytest.fixture
def run(stored):
    return RunFolder(*stored.glob("outputs/frozen/*"))


@pytest.mark.parametrize("path", ARCHIVES.values())
def test_the_archive_names_no_machine_s_folders(path):
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and not member.name.endswith(".py"):
                content = archive.extractfile(member).read()
                assert not any(top in content for top in (b"/tmp/", b"/home/", b"/root/"))


def test_a_run_resumes_with_all_of_its_state(cli, run):
    before, rows = Checkpoint.open(run.checkpoints()[-1]).state(), read_metrics(run.path)
    # At a rate of 0 the weights must stay as they were loaded, while every counter continues.
    flags = ("--set=stop.timesteps_total=320", "--set=config.lr=0", "--debug")
    status, printed = cli("train", "--resume", run.path, *flags)
    assert status == 0 and "Note:" not in printed, printed
    after = Checkpoint.open(run.checkpoints()[-1]).state()

    assert any("inverse_dynamics" in name for name in before["policy"]["model"])
    torch.testing.assert_close(after["policy"]["model"], before["policy"]["model"], rtol=0, atol=0)
    (adam, muon), (old_adam, old_muon) = (s["policy"]["optimizers"] for s in (after, before))
    assert (old_adam[0]["step"], adam[0]["step"]) == (8, 10)
    assert muon.keys() == old_muon.keys() != set()
    (curiosity,), (old_curiosity,) = (s["wrappers"]["Curiosity"] for s in (after, before))
    assert np.all(curiosity["counts"] >= old_curiosity["counts"])
    assert 256 < curiosity["counts"].sum() <= 320
    assert after["wrappers"]["NormalizeRewards"][0]["count"] == pytest.approx(320)
    assert (after["tally"]["steps"], after["tally"]["iteration"]) == (320, 5)
    assert read_metrics(run.path)[:-1] == rows


def test_a_checkpoint_plays_the_episodes_that_it_played_then(cli, run, tmp_path):
    then = Rollout.read(*run.path.glob("rollouts/*.json"))
    status, printed = cli("rollout", run.path, "--episodes=3", "--seed=1", "--out", tmp_path / "a")
    assert status == 0, printed
    now = Rollout.read(tmp_path / "a")
    assert (now.returns, now.lengths) == (then.returns, then.lengths) == ((0, 0, 0), (37, 51, 123))
    status, printed = cli("score", run.path)
    assert status == 0 and "starpilot 256 3 0.00 ± 0.00 -0.041" in " ".join(printed.split())


def test_runs_and_evaluations_are_reported_on(cli, stored, tmp_path):
    status, printed = cli(
        "report", stored / "outputs", stored / "evaluation", "--out", tmp_path / "r"
    )
    assert status == 0 and "3 runs of 2 methods" in printed, printed
    status, printed = cli("compare", stored / "evaluation", stored / "evaluation")
    assert status == 0 and "maze" in printed and "starpilot" in printed, printed


def test_a_sweep_s_stage_tasks_are_recognised(stored):
    """A task that did not match its stored `leg` would be trained again, or PBT's run replaced."""
    sweep = Sweep.read(stored / "pbt")
    point = sweep.trials["trial-000"].point
    for stage in (1, 2):
        (task,) = StageTask.all_of(sweep.plan, "trial-000", point, stage, "trial-000")
        folder = sweep.path / task.stage_key("trial-000", stage)
        assert (folder / "leg.txt").read_text() == task.model_dump_json()
        assert stored_outcome(task, folder).steps == 128 * stage


@pytest.mark.slow
def test_an_interrupted_sweep_continues_and_repeats_no_run(submission, stored):
    finished = stored / "grid/runs/trial-000/starpilot-0"
    before = [(finished / name).read_bytes() for name in ("metrics.jsonl", "outcome.json")]
    flags = (stored / "frozen.yaml", "--seeds=2", "--out", stored / "grid")
    status, printed = submission.run_warm(*SWEEP, *flags)
    assert status == 0, printed
    assert [(finished / name).read_bytes() for name in ("metrics.jsonl", "outcome.json")] == before
    (result,) = Sweep.read(stored / "grid").trials["trial-000"].results
    assert [outcome.steps for outcome in result.runs.values()] == [256, 256]


@pytest.mark.slow
def test_a_grader_keeps_its_scores_takes_a_push_and_works_its_queue(cli, stored, tmp_path):
    grader, team = GraderFolder.open(stored / "grader"), tmp_path / "team"
    with grader.transaction() as queue:
        scored, *_ = before = queue.submissions()
    assert [each.state for each in before] == ["scored", "running", "queued"]

    # The release's hooks are still installed, and now import today's code.
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C"]
    remote = grader.path / "teams/ants.git"
    for folder, *words in (
        (tmp_path, "clone", "--branch=submission-queued", remote, team),
        (team, "commit", "--allow-empty", "-m", "After the upgrade"),
        (team, "tag", "-a", "-m", "After the upgrade", "submission-new"),
        (team, "push", "origin", "submission-new"),
    ):
        variables = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        subprocess.run([*git, folder, *words], env=variables, check=True, capture_output=True)

    status, printed = cli("grader", "run", grader.path, "--once", "--trust-submissions")
    assert status == 0, printed
    with grader.transaction() as queue:
        after = queue.submissions()
    assert [(each.state, each.faults) for each in after] == [("scored", 0)] * 4, printed
    assert after[0] == scored
    versions = [each.tracks["sample-efficiency"]["judge_versions"] for each in after]
    assert versions == [[1], [JUDGE_VERSION], [JUDGE_VERSION], [JUDGE_VERSION]]
    page = (grader.public / "submissions/2/index.html").read_text()
    assert f"version {JUDGE_VERSION} of the judge" in page
    assert not grader.database.stat().st_mode & 0o077
    assert [each.tracks["sample-efficiency"]["failures"] for each in after] == [[]] * 4
    board = json.loads((grader.public / "leaderboard.json").read_text())
    (row,) = board["tracks"]["sample-efficiency"]["rows"]
    assert (row["team"], row["entries"]) == ("Ants", 4)
    is_marked = "judge version 1" in (grader.public / "index.html").read_text()
    assert is_marked == (row["id"] == scored.id)
    result = scored.tracks["sample-efficiency"]  # Its stored interval was one over episodes.
    assert result["low"] == result["value"] == result["high"]


@since_version_2
def test_a_dataset_holds_the_episode_that_is_played_today(cli, run, stored, tmp_path):
    status, printed = cli(
        "rollout", run.path, "--episodes=1", "--seed=1", "--dataset", tmp_path / "d"
    )
    assert status == 0, printed
    then, now = (each / "starpilot" for each in (stored / "dataset", tmp_path / "d"))
    indexes = [json.loads((each / "dataset.json").read_text()) for each in (then, now)]
    assert (
        indexes[0]["episodes"] == indexes[1]["episodes"] and indexes[0].keys() == indexes[1].keys()
    )
    np.testing.assert_equal(*(dict(np.load(each / "episode-000000.npz")) for each in (then, now)))


@since_version_2
def test_an_env_goes_on_from_a_saved_state(stored):
    env = gymnasium.make("procgen_kit.gym:procgen/maze-v0")
    env.reset(seed=1)
    env.unwrapped.set_state((stored / "maze.state").read_bytes())
    frames = [env.step(action)[0] for action in (5, 7, 3, 1)]
    np.testing.assert_array_equal(frames, np.load(stored / "maze-next-frames.npy"))


@since_version_2
@pytest.mark.parametrize("name", ["plr", "two"])
def test_a_run_with_a_level_sampler_or_two_games_resumes(cli, stored, name):
    run = RunFolder(*stored.glob(f"research/{name}/*"))
    status, printed = cli(
        "train", "--resume", run.path, "--set=stop.timesteps_total=320", "--debug"
    )
    assert status == 0 and "Continuing from step 256" in printed and "Note:" not in printed, printed
    assert read_metrics(run.path)[-1]["timesteps_total"] == 320 and not run.restored_from()


@since_version_2
def test_a_sweep_of_methods_is_scored(cli, stored):
    status, printed = cli("score", stored / "methods")
    assert status == 0 and "plain, trained on" in printed and "slow, trained on" in printed, printed


@since_version_2
@pytest.mark.slow
def test_an_interrupted_run_is_judged_again_by_today_s_judge_and_its_files_are_kept(cli, stored):
    folder = stored / "interrupted"
    (folder / "judge/evaluator/proxy/server.py").write_text("raise SystemExit('the old server')")
    flags = ("--preset=smoke", "--games=maze", "--episodes=200", "--out", folder)
    status, printed = cli("evaluate", folder / "snapshot", *flags, submission=stored)
    assert status == 0 and "interrupted once" not in printed, printed
    result = EvaluationFolder(folder).result("maze", 0)
    assert (result.judge_version, len(result.outcomes)) == (JUDGE_VERSION, 200)
    assert list(folder.glob("superseded/maze-0-*/outputs/rewards.npy"))


@pytest.mark.slow
def test_a_finished_run_stays_with_its_judge_s_version_beside_a_new_one(cli, stored):
    folder = EvaluationFolder(stored / "evaluation")
    kept = (folder.game("starpilot", 0) / "result.json").read_bytes()
    shutil.rmtree(folder.game("maze", 0))
    flags = ("--preset=smoke", "--games=starpilot,maze", "--episodes=4", "--out", folder.path)
    status, printed = cli("evaluate", folder.snapshot, *flags, submission=stored)
    assert status == 0 and "Version 1 of the judge decided 1 run." in printed, printed
    assert (folder.game("starpilot", 0) / "result.json").read_bytes() == kept
    assert folder.result("maze", 0).judge_version == JUDGE_VERSION
