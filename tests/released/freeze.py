"""Write a release's stored files into an archive, for test_released.py to open.

    .venv/bin/python tests/released/freeze.py CHECKOUT_OF_THE_RELEASE tests/released/NAME.tar.xz

Run it once for each release that adds a format version. Never replace an archive.
In the archive, @FOLDER@, @KIT@ and @PYTHON@ stand for this machine's paths.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXPERIMENT = """\
frozen:
  run: BatchedPPO
  stop: {timesteps_total: 256}
  keep_checkpoints_num: 1
  config:
    seed: 1
    env_config: {env_name: starpilot}
    wrappers: [curiosity, reduce_actions, frame_difference]
    model:
      custom_model_config: {channels: [4, 4], blocks: 1, hidden_size: 16, average_pool: 1}
    num_envs_per_env_runner: 4
    rollout_fragment_length: 16
    num_epochs: 1
    minibatch_size: 32
    optimizer: muon
    inverse_dynamics_coeff: 0.1
    num_cpus_for_main_process: 1
    num_gpus: 0
    precision: fp32
"""
GRADER_RULES = """\
tracks: sample-efficiency
per_day: 9
rules: {extends: smoke, games: starpilot, steps: 128, episodes: 4}
"""
SAVE_STATE = """\
import gymnasium, numpy, pathlib
env = gymnasium.make("procgen_kit.gym:procgen/maze-v0")
env.reset(seed=0)
env.step(1)
pathlib.Path("maze.state").write_bytes(env.unwrapped.get_state())
numpy.save("maze-next-frames.npy", [env.step(action)[0] for action in (5, 7, 3, 1)])
"""
# Logs, sockets and large copies of the code.
LEFT_OUT = ("*.log", "events.out.*", "__pycache__", "snapshots", "prepared", "cache", "socket")


class Release:
    def __init__(self, checkout, folder):
        self.checkout, self.folder = checkout, folder
        self.variables = os.environ | {
            "PYTHONPATH": str(checkout),
            "PROCGEN_KIT_SUBMISSION": str(checkout),
            "PROCGEN_KIT_CACHE": str(folder / "cache"),
            "OUTPUTS_DIR": str(folder / "outputs"),
        }

    def start(self, *arguments):
        command = [sys.executable, "-m", "procgen_kit", *map(str, arguments)]
        return psutil.Popen(command, cwd=self.folder, env=self.variables)

    def run(self, *arguments):
        assert self.start(*arguments).wait() == 0

    def kill_at(self, pattern, *arguments):
        """Run a command until a file that matches `pattern` appears."""
        process = self.start(*arguments)
        while not any(self.folder.glob(pattern)):
            assert process.poll() is None
            time.sleep(0.02)
        children = process.children(recursive=True)
        process.kill()
        psutil.wait_procs([process, *children], timeout=30)


def write_grader(release):
    """Its first tag is scored, its second was interrupted, and its third is queued."""
    release.run("grader", "init", "grader")
    (release.folder / "grader/grader.yaml").write_text(GRADER_RULES)
    release.run("grader", "add-team", "grader", "Ants")
    team = shutil.copytree(release.checkout / "examples/bandit", release.folder / "team")
    git = ["git", "-C", team, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init"], check=True)
    subprocess.run([*git, "add", "--all"], check=True)
    for name in ("scored", "interrupted", "queued"):
        subprocess.run([*git, "commit", "--allow-empty", "-m", name], check=True)
        subprocess.run([*git, "tag", "-a", "-m", name, f"submission-{name}"], check=True)
        subprocess.run([*git, "push", "../grader/teams/ants.git", f"submission-{name}"], check=True)
        if name == "scored":
            release.run("grader", "run", "grader", "--once", "--trust-submissions")
    begun = "grader/evaluations/2/*/evaluation.json"
    release.kill_at(begun, "grader", "run", "grader", "--trust-submissions")
    shutil.rmtree(team)


def write_research_files(release):
    """A dataset, an env's state, a level sampler's run, a two-game run and a sweep of methods."""
    (run,) = release.folder.glob("outputs/frozen/*")
    release.run("rollout", run, "--episodes=1", "--seed=1", "--dataset=dataset", "--out=one.json")
    python = [sys.executable, "-c", SAVE_STATE]
    subprocess.run(python, cwd=release.folder, env=release.variables, check=True)
    train = ("train", "-f", "frozen.yaml", "--local-dir=research")
    plr = ("config.level_sampler=plr", "config.env_config.num_levels=5")
    release.run(*train, "--experiment-name=plr", *(f"--set={each}" for each in plr))
    release.run(*train, "--experiment-name=two", "--set=config.env_config.env_name=maze+miner")
    methods = ("--compare", "plain", "--compare", "slow", "config.lr=1e-5")
    release.run("sweep", "frozen.yaml", "--episodes=2", "--out=methods", *methods)


def write_interrupted_evaluation(release):
    """Its training has ended, and its rollout has begun."""
    rules = ("--preset=smoke", "--games=maze", "--episodes=200", "--out=interrupted")
    begun = "interrupted/games/*/rollout.log"
    release.kill_at(begun, "evaluate", release.checkout / "examples/bandit", *rules)


def write_stored_files(release):
    (release.folder / "frozen.yaml").write_text(EXPERIMENT)
    release.run("train", "-f", "frozen.yaml", "--rollout", "--episodes=3", "--seed=1")
    sweep = ("sweep", "frozen.yaml", "--set=sweep.cpus_per_run=1000")  # One run at a time.
    release.kill_at("grid/runs/*/*/outcome.json", *sweep, "--seeds=2", "--out=grid")
    pbt = ("--method=pbt", "--samples=2", "--set=sweep.stages=2", "--out=pbt")
    search = "--set=config.lr={loguniform: [1e-4, 1e-2]}"
    release.kill_at("pbt/stages/*/2/*/outcome.json", *sweep, *pbt, search)
    rules = ("--preset=smoke", "--games=starpilot,maze", "--episodes=4")
    release.run("evaluate", release.checkout / "examples/bandit", *rules, "--out=evaluation")
    write_grader(release)
    write_research_files(release)
    write_interrupted_evaluation(release)


def pack(release, archive):
    paths = {release.folder: "@FOLDER@", release.checkout: "@KIT@", sys.executable: "@PYTHON@"}
    folder = release.folder.with_name("packed")
    shutil.copytree(release.folder, folder, ignore=shutil.ignore_patterns(*LEFT_OUT))
    for file in [*folder.rglob("*.json"), *folder.glob("grader/hooks/*")]:
        text = file.read_text()
        for path, placeholder in paths.items():
            text = text.replace(str(path), placeholder)
        file.write_text(text)
    assert not Path(archive).exists()
    subprocess.run(["tar", "-cJf", archive, "--numeric-owner", "-C", folder, "."], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        release = Release(Path(sys.argv[1]).resolve(), Path(scratch, "stored"))
        release.folder.mkdir()
        write_stored_files(release)
        pack(release, sys.argv[2])
