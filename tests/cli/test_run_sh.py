"""`run.sh` as a user runs it: real processes, real Ray, and a copy of the kit."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics

ENDLESS = "--set=stop.timesteps_total=1e9"

DROPPED_IN = {
    "models/mine/__init__.py": "",
    "models/mine/layers.py": "WIDTH = 8\n",
    "models/mine/net.py": """\
from ray.rllib.models import ModelCatalog
from models.impala_cnn_torch import ImpalaCNN
from .layers import WIDTH

class Mine(ImpalaCNN):
    def build(self, space, num_actions, **options):
        print("my model is", WIDTH, "wide")
        return super().build(space, num_actions, channels=[WIDTH])

ModelCatalog.register_custom_model("mine", Mine)
""",
    "envs/mine.py": """\
import gym
from ray.tune import registry
from envs.procgen_env_wrapper import ProcgenEnvWrapper

registry.register_env("mine", lambda config: gym.Wrapper(ProcgenEnvWrapper(config)))
""",
    "envs/unused.py": "raise SystemExit('imported though unused')\n",
    "algorithms/broken.py": "def (\n",
}


def latest_run(submission):
    return next(iter(RunFolder.newest_first(submission.path / "outputs" / "tiny")), None)


def wait_until_saved(submission, process, wait_for):
    wait_for(lambda: process.poll() is not None or list(submission.path.glob("outputs/**/*.npz")))
    assert process.poll() is None, process.communicate()[0]
    return latest_run(submission)


def test_dropped_in_plugins_train_and_roll_out(submission, root, tmp_path):
    for name, text in DROPPED_IN.items():
        submission.write(name, text)
    copied = (root / "algorithms/batched_ppo.py").read_text().replace('"BatchedPPO"', '"MyPPO"')
    submission.write("algorithms/my_ppo.py", copied)
    home, long_tmp = tmp_path / "home", tmp_path / ("t" * 60)
    home.mkdir(), long_tmp.mkdir()

    status, printed = submission.run(
        *("--rollout", "--train", "--greedy", "--set=run=MyPPO", "--set=env=mine"),
        *("--set=config.model.custom_model=mine", "--set=config.callbacks=example_callbacks"),
        EPISODES="2",
        OUTPUTS_DIR="kept here",
        HOME=str(home),
        TMPDIR=str(long_tmp),
    )
    assert status == 0, printed
    assert submission.survivors() == []
    assert printed.count("my model is 8 wide") == 2 and "slower path" in printed
    assert re.search(r"2 episodes: return \S+ ± \S+, score \S+ ± ", printed)
    assert not re.search(r"(?i)warning|deprecat|traceback|unmaintained|pid=|INFO", printed), printed
    (run,) = (submission.path / "kept here" / "tiny").iterdir()
    assert 0 <= read_metrics(run)[-1]["custom_metrics"]["idle_actions"] <= 1
    assert list(home.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "runners", "addresses"),
    [(signal.SIGINT, 0, set()), (signal.SIGTERM, 1, {"127.0.0.1"})],
)
def test_a_signal_to_the_whole_command_saves_and_exits(submission, number, runners, addresses):
    # An endless update: the progress bar must move, and the signal must be handled, during it.
    flags = ("--set=config.num_epochs=1e6", f"--set=config.num_env_runners={runners}")
    process = submission.start("--train", "--rollout", *flags)
    for line in process.stdout:
        if "| learning" in line:
            break
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for each in submission.survivors()
        for connection in each.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == addresses  # Only env runners need Ray.
    os.killpg(process.pid, number)
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == 128 + number, printed
    assert "--train --resume outputs/tiny/starpilot-" in printed and "Playing" not in printed
    assert submission.survivors() == []
    (path,) = latest_run(submission).checkpoints()
    assert Checkpoint.open(path).state()["policy"]["optimizers"][0][0]["step"] > 0


@pytest.mark.slow
def test_after_kill_9_nothing_survives_and_the_run_resumes(submission, wait_for):
    process = submission.start("--train", ENDLESS, "--set=checkpoint_freq=7")
    run = wait_until_saved(submission, process, wait_for)
    process.kill()
    wait_for(lambda: not submission.survivors(), seconds=30)

    limit = Checkpoint.open(run.checkpoints()[-1]).steps + 128
    status, printed = submission.run_warm(
        "--train", "--resume", "--debug", f"--set=stop.timesteps_total={limit}"
    )
    assert status == 0, printed
    steps = [row["timesteps_total"] for row in read_metrics(run.path)]
    assert steps == list(range(64, limit + 1, 64))


@pytest.mark.slow
def test_a_broken_plugin_names_its_file_and_line(submission):
    submission.write("envs/typo.py", "register_env('typo', None)\nx = (\n")
    submission.write("models/bad.py", "\nimport nothing_here\nregister_custom_model('bad', 0)\n")
    submission.write("algorithms/twin.py", "register_trainable('BatchedPPO', 0)\n")
    status, printed = submission.run_warm(
        "validate", "--set=env=typo", "--set=config.model.custom_model=bad"
    )
    assert status == 2 and "Traceback" not in printed
    assert "envs/typo.py:2: SyntaxError" in printed
    assert "models/bad.py:2: ModuleNotFoundError: No module named 'nothing_here'" in printed
    assert re.search(r"algorithms/batched_ppo.py:\d+ and algorithms/twin.py:1. Rename", printed)


@pytest.mark.slow
def test_the_smoke_experiment_shows_a_bar_on_a_terminal_and_ends_with_a_score(submission):
    ours, theirs = pty.openpty()
    variables = {"EXPERIMENT": "experiments/smoke.yaml", "TERM": "xterm", "COLUMNS": "120"}
    command = [submission.path / "run.sh", "--train", "--rollout"]
    shown = b""
    with subprocess.Popen(command, env=submission.env | variables, stdout=theirs, cwd="/") as kit:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert kit.returncode == 0
    assert re.search(r"━.*/1,024 steps \| learning \d+% \| [\d,]+ steps/s", shown.decode())
    assert re.search(r"5 episodes: return .*, score ", shown.decode())


@pytest.mark.slow
def test_rllibs_ppo_trains_on_a_running_cluster_as_it_does_alone(submission, train, nodes):
    address, token = nodes.address, nodes.variables
    status, printed = submission.run("--train", "--set=run=PPO", "--ray-address", address, **token)
    assert status == 0, printed
    there, here = latest_run(submission), train("run=PPO").spec.run
    assert read_metrics(there.path)[-1]["learner"] == read_metrics(here.path)[-1]["learner"]


def test_run_sh_passes_on_arguments_and_the_exit_status(submission):
    assert submission.run("--rollout", "no such $file") == (
        2,
        "no such $file: no checkpoint here. Train first (./run.sh --train), "
        "or name a checkpoint file or a run's folder.\n",
    )
    status, printed = submission.run("--resume")
    assert status == 2 and "add --train or --rollout" in printed
    assert "--restore" in submission.run("--train", "--help")[1]
    assert not Path(submission.path, "outputs").exists()


def test_run_sh_uses_utf_8_in_an_ascii_locale(submission):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    status, printed = submission.run("validate", "--set=run=é", **locale)
    assert status == 2 and "no algorithm named 'é'" in printed, printed
