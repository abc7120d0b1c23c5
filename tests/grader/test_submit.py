"""`procgen-kit submit`: the checks that run before anything is pushed."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from evaluator.grader.folder import GraderFolder
from evaluator.judging.set_up import environment_for

slow = pytest.mark.slow

MINE = """\
from ray.tune.registry import register_env
from procgen_kit.sampling.batched import BatchedProcgen

def create(config):
    from .parts import table
    if config["env_name"] in ("Bigfish", "maze"):
        open("data/fish.npy")
    return BatchedProcgen(config)

register_env("mine", create)
"""


@pytest.fixture
def kit(grader, submission):
    """The starter kit, committed, with a custom env."""
    team = grader.team(path=submission.path)
    tiny = (team.path / "experiments/tiny.yaml").read_text()
    submission.write(
        "experiments/tiny.yaml",
        tiny.replace("  run:", "  env: mine\n  run:")
        + "    wrappers: [frame_stack: {frames: 2}]\n",
    )
    submission.write(".gitignore", "__pycache__/\nevaluations/\n")
    for name, text in {
        "envs/mine.py": MINE,
        "envs/parts/table.py": "",
        "data/fish.npy": "",
    }.items():
        submission.write(name, text)
    team.commit_all()
    return team


def edit(team, name, old, new):
    (team.path / name).write_text((team.path / name).read_text().replace(old, new))


def state_of(team):
    return (
        team.git("status", "--porcelain"),
        team.git("for-each-ref"),
        team.git("ls-remote", "grader"),
    )


def refused(team, *arguments, code=2):
    before = state_of(team)
    status, printed = team.run("submit", *arguments)
    assert status == code and state_of(team) == before, printed
    return printed


def test_submit_makes_an_annotated_tag_and_pushes_only_that(grader, team):
    team.commit()
    team.git("tag", "-am", "Mine", "v1")
    team.git("config", "push.followTags", "true")
    (team.path / "notes.txt").touch()
    assert "Would submit run.sh" in refused(team, "one", "--dry-run", code=0)

    code, printed = team.run("submit", "submission-one", "-m", "Wider")
    assert code == 0 and "left out: notes.txt" in printed and "queued for Ants" in printed
    assert team.git("cat-file", "tag", "submission-one").endswith("\nWider")
    assert team.git("status", "--porcelain") == "?? notes.txt"
    assert "v1" not in team.git("ls-remote", "grader")
    assert "this commit was submitted as submission-one" in refused(team, "two")
    team.commit()
    assert "submission-one: was submitted already" in refused(team, "one")


def test_submit_keeps_no_tag_when_the_push_fails(grader, team):
    team.commit()
    grader.configure(per_round=0)  # The published status, which the checks use, is now stale.
    printed = refused(team, "one", code=1)
    assert "The round is closed" in printed and "No tag was kept" in printed


def test_submit_needs_a_reachable_remote_and_an_unused_name(team, tmp_path):
    assert "has no commit yet" in refused(team, "one")
    team.commit()
    assert "is not valid in a tag name" in refused(team, "two words")
    assert "this tag already exists locally" in refused(team, team.tag("mine"))
    assert "Did you mean 'grader'?" in refused(team, "one", "--remote=gradr")
    team.git("remote", "add", "gone", str(tmp_path / "nowhere"))
    assert "'gone' cannot be reached" in refused(team, "one", "--remote=gone")
    team.git("remote", "remove", "grader")
    assert "git remote add grader" in team.run("submit", "one")[1]


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_grader_is_refused_until_it_is_upgraded_and_started(
    team, root, cli, tmp_path, version
):
    with tarfile.open(root / f"tests/released/version-{version}.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    old = GraderFolder.open(tmp_path / "old/grader")
    team.git("remote", "set-url", "grader", str(old.path / "teams/ants.git"))
    team.commit()
    before = state_of(team)
    for command in ("submit new", "status", "status --json", "cancel queued", "choose scored"):
        code, printed = team.run(*command.split())
        assert code == 2 and "Ask the organiser to upgrade it" in printed, printed
        assert len(printed.splitlines()) == 1 and state_of(team) == before

    with closing(sqlite3.connect(old.database)) as database, database:  # Leave nothing to judge.
        database.execute("DELETE FROM submissions WHERE state != 'scored'")
    assert cli("grader", "run", old.path, "--once", "--trust-submissions")[0] == 0
    code, printed = team.run("status")
    assert code == 0 and "submission-scored: scored" in printed, printed


def test_a_plain_remote_also_accepts_each_commit_only_once(team, tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "plain"], check=True)
    team.git("remote", "set-url", "grader", str(tmp_path / "plain"))
    team.commit()
    assert "add --remote grader" in refused(team, "one")
    code, printed = team.run("submit", "one", "--remote=grader")
    assert code == 0 and "not a procgen-kit grader" in printed
    assert "submitted as submission-one" in refused(team, "two", "--remote=grader")
    assert team.run("status")[0] == 2


@pytest.mark.parametrize(
    "name",
    [
        "experiments/tiny.yaml",
        "envs/parts/table.py",
        "envs/frame_stack.py",
        "models/lstm.py",
        "run.sh",
    ],
)
def test_an_edit_to_a_needed_file_must_be_committed(kit, name):
    edit(kit, name, "\n", "\n\n") if name != "envs/parts/table.py" else edit(kit, name, "", "#")
    assert f"{name} is needed, but has changes that are not committed" in refused(kit, "a")


@slow
def test_the_experiment_of_each_track_is_checked(kit, submission):
    (kit.path / "aicrowd.json").write_text(
        '{"experiment": {"sample-efficiency": "experiments/tiny.yaml", '
        '"generalization": "experiments/few.yaml"}}'
    )
    kit.commit_all()
    assert "'experiments/few.yaml', which is not in the commit" in refused(kit, "a")
    assert "which is not in the commit" in kit.push(kit.tag("a"))[1]
    (kit.path / "experiments/few.yaml").write_text("few: {extends: tiny.yaml, config: {lr: -1}}")
    kit.commit_all()
    before = state_of(kit)
    status, printed = submission.run("submit", "b")  # Its plugins need a process of their own.
    assert status == 2 and "few.yaml:1" in printed and state_of(kit) == before
    edit(kit, "experiments/few.yaml", "-1", "0.01")
    kit.commit_all()
    status, printed = submission.run("submit", "b", "--dry-run")
    assert status == 0, printed
    assert "for sample-efficiency and experiments/few.yaml (BatchedPPO" in printed


def test_a_needed_file_that_git_ignores_or_lacks_is_named(kit, tmp_path):
    (tmp_path / "weights.pt").touch()
    edit(kit, "experiments/tiny.yaml", "starpilot", f"starpilot\n      w: {tmp_path}/weights.pt")
    edit(kit, ".gitignore", "evaluations/", "data/")
    kit.git("rm", "-q", "--cached", "data/fish.npy")
    kit.commit_all()
    (kit.path / "envs/parts/__init__.py").touch()
    printed = refused(kit, "a")
    assert "data/fish.npy is needed, but git ignores it" in printed
    assert "envs/parts/__init__.py is needed, but is not committed" in printed
    assert "weights.pt: the experiment names this file" in printed


@pytest.mark.parametrize("marker", [".pretrained", ".dataset"])
def test_a_needed_file_that_the_judge_leaves_out_is_named(kit, marker):
    (kit.path / "data" / marker).touch()
    kit.commit_all()
    printed = refused(kit, "a")
    assert (
        "data/fish.npy is needed, but the judge leaves out data/" in printed and marker in printed
    )


@pytest.mark.slow
def test_a_commit_with_the_pretrained_agents_is_judged_without_them(grader, team, root):
    shutil.copytree(root / "pretrained", team.path / "pretrained")
    team.commit('assert Path("agent.py").exists() and not Path("pretrained").exists()')
    assert "pretrained/coinrun.npz" in team.git("ls-files")
    code, printed = team.run("submit", "one")
    assert code == 0, printed
    grader.work()
    (row,) = grader.rows()
    assert team.states() == ["scored"] and not row["failed"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("aicrowd.json", '{"experiment": "gone.yaml"}', "gone.yaml', and there is no such file"),
        ("aicrowd.json", '{"debug": "maybe"}', "debug should be a valid boolean"),
        (
            "experiments/tiny.yaml",
            "tiny:\n  run: PPO\n  stpo: 1",
            "tiny.yaml:3: unknown key 'stpo'",
        ),
        ("weights.bin", 30_000_001, "weights.bin: 30,000,001 bytes, over the limit of 30 MB"),
    ],
)
def test_a_bad_file_is_named(kit, name, text, message):
    (kit.path / name).write_text(text if isinstance(text, str) else "0" * text)
    kit.commit_all()
    assert message in refused(kit, "a")


@slow
def test_resources_beyond_the_graders_instance_are_refused(grader, kit, submission):
    grader.configure({"instance": "m5.xlarge", "max_envs": 2})
    grader.work()
    edit(kit, "experiments/tiny.yaml", "gpus: 0", "gpus: 1")
    edit(kit, "experiments/tiny.yaml", "main_process: 1", "main_process: 8")
    edit(kit, "experiments/tiny.yaml", "length: 16", "length: 400000")
    kit.commit_all()
    code, printed = submission.run("submit", "a")
    assert code == 2 and grader.submissions() == []
    for words in ("has 4 vCPUs", "has no GPU", "the limit is 2.", "frames alone take 18.3 GiB"):
        assert words in printed


@slow
def test_a_failed_smoke_run_on_a_clean_export_stops_the_push(team):
    (team.path / "untracked.txt").touch()
    team.commit(
        "def rollout(): open('untracked.txt'); honest_rollout()",
        **{".gitignore": "*.txt\nevaluations"},
    )
    printed = refused(team, "a", "--smoke=starpilot", code=1)
    assert "FileNotFoundError" in printed and "nothing was tagged or pushed" in printed
    team.commit()
    code, printed = team.run("submit", "a", "--smoke=starpilot")
    assert code == 0 and "Scaled-down score" in printed and team.states() == ["queued"]


@slow
def test_the_experiment_of_each_track_has_a_smoke_run(team):
    manifest = '{"experiment": {"sample-efficiency": "all.yaml", "generalization": "few.yaml"}}'
    code = "import os; assert os.environ['EXPERIMENT'] == 'all.yaml', os.environ['EXPERIMENT']"
    team.commit(code, **{"aicrowd.json": manifest, ".gitignore": "evaluations"})
    assert "AssertionError: few.yaml" in refused(team, "a", "--smoke=starpilot", code=1)


def test_the_grader_refuses_a_misspelt_key_in_the_manifest(team):
    printed = team.submit("a", **{"aicrowd.json": '{"experiments": "mine.yaml"}'})[1]
    assert "Did you mean 'experiment'" in printed and team.states() == []


@slow
def test_the_starter_kit_is_submitted_and_learns_a_private_game(grader, kit, submission):
    limits = {"return_min": 0, "return_blind": 1, "return_max": 11}
    private = {"own": {"env_name": "starpilot", "private_range": limits}}
    grader.configure({"steps": 128, "episodes": 2, "grace_time": 60}, private_games=private)
    code, printed = submission.run("submit", "a")
    assert code == 0, printed
    assert "Submitting experiments/tiny.yaml (BatchedPPO with impala_cnn_torch)" in printed
    assert "envs/mine.py:6: this seems to branch on 'bigfish'" in printed

    cached = environment_for(kit.path, grader.path / "cache/ants")
    cached.parent.mkdir(parents=True)
    cached.symlink_to(sys.prefix)  # Avoids spending minutes on a new virtualenv.
    grader.work()
    (row,) = grader.rows()
    assert row["failed"] == {}, kit.run("status")[1]
    (rollout,) = grader.path.glob("evaluations/1/*/games/own-0/outputs/tiny/*/rollouts/*.json")
    agent_report = json.loads(rollout.read_text())
    assert agent_report["game"]["private_range"] == limits
    assert row["games"]["own"] == pytest.approx((sum(agent_report["returns"]) / 2 - 1) / 10)
