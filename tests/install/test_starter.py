"""`procgen-kit init`, from a checkout, from the wheel and from a git URL."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from evaluator.games.library import engine_folder
from evaluator.judging.set_up import environment_for

GIT = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")


def contents(folder):
    """Each file's bytes, and whether it can be run."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): (path.read_bytes(), os.access(path, os.X_OK))
        for path in files
    }


def test_it_writes_a_whole_submission_beside_what_is_there(cli, root, tmp_path):
    folder = tmp_path / "Ann's $agent"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    status, printed = cli("init", folder)
    written = contents(folder)
    assert status == 0 and written["notes.txt"][0] == b"mine"
    assert written["run.sh"] == ((root / "run.sh").read_bytes(), True)
    assert {"evaluator/proxy/client.py", "procgen_kit/learning/execution/kernels/program.c"} < set(
        written
    )
    assert [name for name in written if "__pycache__" in name or ".venv" in name] == []
    step = next(line for line in printed.splitlines() if line.startswith("  cd "))
    assert subprocess.check_output(f"{step}; pwd", shell=True, text=True) == f"{folder}\n"


def test_it_overwrites_nothing_and_never_copies_into_itself(cli, root, tmp_path, tiny):
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent/train.py").write_text("mine")
    status, printed = cli("init", tmp_path / "agent")
    assert status == 2 and "already has train.py" in printed
    assert contents(tmp_path / "agent") == {"train.py": (b"mine", False)}

    assert cli("init", root / "models/new")[0] == 2 and not (root / "models/new").exists()
    status, printed = cli("init", tiny)
    assert status == 2 and "cannot be written" in printed


def test_a_copy_that_fails_halfway_leaves_nothing(root, tmp_path):
    command = ["prlimit", "--fsize=100000", sys.executable, "-Bm", "procgen_kit", "init", tmp_path]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 2 and "File too large" in done.stderr
    assert len(done.stderr.splitlines()) == 1 and list(tmp_path.iterdir()) == []


@pytest.fixture
def run(tmp_path, cache):
    """Runs commands in a new environment, which borrows the tests' libraries but has no kit."""
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    variables = os.environ | {
        "PATH": f"{tmp_path / 'venv/bin'}:{os.environ['PATH']}",
        "PYTHONPATH": "",
        "PROCGEN_KIT_CACHE": str(cache),
        "PROCGEN_KIT_ENGINE": str(engine_folder(Path(sys.prefix))),
        "GIT_CONFIG_GLOBAL": os.devnull,
    }

    def run(*command, cwd=tmp_path, status=0):
        done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def commit(run, folder):
    for words in (["init"], ["add", "--all"], ["commit", "-m", "Start"]):
        run(*GIT, *words, cwd=folder)


def install(run, what):
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile")
    run("python", "-m", "pip", "install", "--ignore-installed", *offline, what)


@pytest.mark.slow
def test_a_git_url_gives_every_file(cli, run, tmp_path):
    cli("init", tmp_path / "source")
    expected = contents(tmp_path / "source")
    commit(run, tmp_path / "source")
    install(run, f"git+file://{tmp_path}/source")
    run("procgen-kit", "init", "agent")
    assert contents(tmp_path / "agent") == expected


@pytest.mark.slow
def test_the_wheel_trains_evaluates_and_submits(cli, run, tmp_path, tiny, cache):
    source, agent = tmp_path / "source", tmp_path / "agent"
    cli("init", source)
    expected = contents(source)
    run("python", "-c", "from setuptools import build_meta as b; b.build_sdist('..')", cwd=source)
    install(run, next(tmp_path.glob("*.tar.gz")))  # pip makes the wheel from the archive.
    assert "No module named 'models'" in run("python", "-c", "import models", status=1)
    assert "procgen-kit init DIR" in run("procgen-kit", "train", status=2)
    run("procgen-kit", "init", agent)
    assert contents(agent) == expected

    tiny.rename(agent / "experiments/tiny.yaml")
    (agent / "aicrowd.json").write_text('{"experiment": "experiments/tiny.yaml"}')
    with (agent / "procgen_kit/cli/train.py").open("a") as file:
        file.write("print('its own copy', file=__import__('sys').stderr)\n")
    printed = run("procgen-kit", "train", "--rollout", cwd=agent)
    assert printed.startswith("Checking") and "its own copy" in printed
    assert "5 episodes: return" in printed

    cached = environment_for(agent, cache)
    cached.parent.mkdir()
    cached.symlink_to(sys.prefix)  # In place of minutes of installing another.
    run("procgen-kit", "evaluate", "--preset=smoke", "--games=starpilot", "--steps=128", cwd=agent)
    (result,) = agent.glob("evaluations/*/games/starpilot-0/result.json")
    assert json.loads(result.read_text())["verdict"] == "ok"

    commit(run, agent)
    run("procgen-kit", "grader", "init", "grader")
    remote = run("procgen-kit", "grader", "add-team", "grader", "Ants").splitlines()[0]
    run("git", "remote", "add", "grader", remote, cwd=agent)
    for setting in GIT[2::2]:
        run("git", "config", *setting.split("="), cwd=agent)
    printed = run("procgen-kit", "submit", "first", cwd=agent)
    assert "queued for Ants" in printed and "its own copy" in printed
