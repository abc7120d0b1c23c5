"""End-to-end evaluations: failures, resuming, snapshots and reports."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from evaluator.judging.set_up import environment_for
from evaluator.judging.snapshot import commit_of, select_files
from evaluator.limits import sandbox
from procgen_kit.results.run_loader import RunLoader

slow = pytest.mark.slow

WAITS_ON_STARPILOT = """
    def train():
        honest_train()
        if client.terms().game.env_name == "starpilot":
            subprocess.run("(setsid sleep 600 &)", shell=True)
            (outputs / "waiting").touch()
            while not (outputs / "go").exists():
                time.sleep(0.1)
    """


@pytest.fixture
def start_and_pause(agent, wait_for, root):
    """Start an evaluation, and return once bigfish is judged and starpilot is training."""
    started = []

    def start(*flags):
        waiting = agent.out / "games/starpilot-0/outputs/waiting"
        waiting.unlink(missing_ok=True)
        command = [*agent.command, "--jobs=1", *flags]
        variables = os.environ | {"PROCGEN_KIT_CACHE": str(agent.top / "cache")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(command, cwd=root, env=variables, process_group=0, **pipes)
        started.append(process)
        wait_for(lambda: waiting.exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]
        return process

    agent.write(WAITS_ON_STARPILOT, games="bigfish,starpilot", episodes=2)
    yield start
    for process in started:
        process.kill()
        process.wait()


def unpause_and_wait(agent, process):
    (agent.out / "games/starpilot-0/outputs/go").touch()
    return process.communicate(timeout=120)[0]


@slow
@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGKILL, []), (signal.SIGKILL, ["--no-isolation"]), (signal.SIGINT, [])],
)
def test_a_killed_evaluation_leaves_no_processes_and_resumes_the_unfinished_games(
    agent, start_and_pause, wait_for, cli, number, flags
):
    process = start_and_pause(*flags)
    assert len(agent.survivors()) >= 4
    assert cli(*agent.arguments) == (
        2,
        f"{agent.out}: still being judged. Stop that command first.\n",
    )
    finished = agent.result("bigfish-0")
    os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    wait_for(lambda: not agent.survivors(), seconds=30)

    process = start_and_pause(*flags)
    (agent.path / "agent.py").write_text("an edit made meanwhile")
    printed = unpause_and_wait(agent, process)
    assert process.returncode == 0 and "1 of 2 runs to judge" in printed, printed
    assert agent.result("bigfish-0") == finished

    status, printed = cli(*agent.arguments, "--steps=50")
    assert status == 2 and "results with different rules (steps), code" in printed


@slow
def test_after_an_evaluator_fault_there_is_no_score_until_the_game_is_rerun(agent, start_and_pause):
    process = start_and_pause()
    (server,) = [p for p in agent.survivors() if "evaluator.proxy.server" in p.cmdline()]
    server.kill()
    printed = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "No overall score" in printed and "mean" not in printed
    assert [agent.result(f"{g}-0")["verdict"] for g in ("bigfish", "starpilot")] == [
        "ok",
        "evaluator's fault",
    ]
    assert "Scaled-down score: mean" in unpause_and_wait(agent, start_and_pause())


# Runs a command with standard input as its controlling terminal, so that closing it sends SIGHUP.
ON_A_TERMINAL = """\
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.login_tty(0)
os.execv(sys.argv[1], sys.argv[1:])
"""


@slow
@pytest.mark.parametrize("output", ["pipe", "terminal"])
def test_an_evaluation_finishes_after_its_output_is_closed(agent, root, wait_for, output):
    agent.write(WAITS_ON_STARPILOT, episodes=2)
    outputs = agent.out / "games/starpilot-0/outputs"
    reader, writer = os.pipe() if output == "pipe" else os.openpty()
    prefix = [] if output == "pipe" else [sys.executable, "-c", ON_A_TERMINAL]
    process = subprocess.Popen(
        [*prefix, *agent.command],
        cwd=root,
        env=os.environ | {"PROCGEN_KIT_CACHE": str(agent.top / "cache"), "TERM": "xterm"},
        stdin=subprocess.DEVNULL if output == "pipe" else writer,
        stdout=writer,
        stderr=writer,
    )
    os.close(writer)

    def is_training():
        return (outputs / "waiting").exists() or process.poll() is not None

    try:
        with os.fdopen(reader, "rb", buffering=0) as stream:
            assert b"Judging" in stream.readline()
            if output == "terminal":
                assert os.tcgetpgrp(reader) == process.pid  # So it will receive SIGHUP.
                while not is_training():  # Keep reading, or the live table would fill the buffer.
                    if select.select([stream], [], [], 0.1)[0]:
                        stream.read(65536)
        wait_for(is_training)
        assert process.poll() is None
        (outputs / "go").touch()
        assert process.wait(timeout=120) == 0
    finally:
        process.kill()
        process.wait()
    assert agent.result()["verdict"] == "ok"


@slow
def test_a_failure_in_one_game_does_not_affect_the_others(agent, cli):
    code = "def rollout(): client.terms().game.env_name == 'bigfish' or honest_rollout()"
    agent.write(code, games="bigfish,starpilot", seeds=2, episodes=2)
    status, printed = cli(*agent.arguments, "--json", "--jobs=2")
    report = json.loads(printed[: printed.index("\n}") + 2])
    verdicts = [row["verdict"] for row in report["games"]]
    assert (status, verdicts) == (1, ["crashed", "crashed", "ok", "ok"])
    scores = [row["score"] for row in report["games"]]
    assert scores[:2] == [-1 / 39] * 2
    assert report["overall"]["mean"]["value"] == pytest.approx(sum(scores) / 4)
    assert "2 of 16 games" in report["scaled_down"] and "one seed" not in str(report["notes"])


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo no such package; exit 3", "exited with 3"), ("echo stuck; sleep 600", "took over 2 s")],
)
def test_a_failed_set_up_judges_nothing_and_shows_its_log(agent, cli, script, message):
    agent.write("", setup_time=2 if "sleep" in script else 600)
    (agent.path / "run.sh").write_text(script)
    status, printed = cli(*agent.arguments)
    assert status == 1 and f"run.sh --setup {message}" in printed
    assert not (agent.out / "games").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--games", "maze,coinrn"], "--games maze,coinrn: no game named 'coinrn'"),
        (["--steps", "many"], "--steps many: steps should be a valid integer"),
        (["--preset", "smok"], "Did you mean 'smoke'?"),
        (["--experiment", "nowhere.yaml"], "nowhere.yaml: no such file"),
        (["--out", "."], "holds other files"),
    ],
)
def test_bad_flags_are_refused_before_any_file_is_created(agent, cli, monkeypatch, flags, message):
    monkeypatch.chdir(agent.top)
    status, printed = cli(*agent.arguments, *flags)
    assert status == 2 and message in printed and not agent.out.exists()


def test_a_run_sh_with_windows_line_endings_is_refused_with_that_reason(agent, cli):
    (agent.path / "run.sh").write_bytes(b"#!/bin/sh\r\n")
    status, printed = cli(*agent.arguments)
    assert status == 2 and "run.sh: has Windows line endings" in printed


def test_the_example_is_judged_by_the_rules_that_its_manifest_selects(root, tmp_path, cli):
    example = select_files(root / "examples/bandit", 30).copy_to(tmp_path / "bandit").root
    (example / "aicrowd.json").write_text('{"debug": true, "gpu": false}')
    status, printed = cli("evaluate", example, "--games", "starpilot")
    assert status == 0 and "on a m5.xlarge: 1,024 steps" in printed, printed
    assert "Scaled-down score" in printed and "The score has no interval" in printed
    (path,) = example.glob("evaluations/*/games/starpilot-0/result.json")
    result = json.loads(path.read_text())
    assert (result["verdict"], result["training"]["steps"]) == ("ok", 1024)
    assert (
        result["provenance"]["hardware"]["cpu"] and result["provenance"]["rules"]["steps"] == 1024
    )
    (example / "nohup.out").write_text("no part of the code")
    assert "Already judged" in cli("evaluate", example, "--games", "starpilot")[1]


@slow
@pytest.mark.usefixtures("this_environment")
def test_the_rules_override_the_experiments_game_and_levels(submission):
    tiny = (submission.path / "experiments/tiny.yaml").read_text()
    own = "num_levels: 7\n      env_name: maze\n    evaluation_interval: 1"
    tiny = tiny.replace("env_name: starpilot", own) + "  checkpoint_freq: 0\n"
    submission.write("experiments/tiny.yaml", tiny)
    with (submission.path / "models/impala_cnn_torch.py").open("a") as model:
        model.write("ActorCritic.metrics = lambda self: {'name': 'text'}\n")
    status, printed = submission.run(
        "--evaluate", "--preset=smoke", "--games=starpilot", "--steps=128"
    )
    assert status == 0, printed
    assert "tiny.yaml:8: under the judge, num_levels is 0, not 7" in printed
    assert "no test on unseen levels" in printed
    assert "Note: in training, the model's metric 'name' is not logged" in printed
    assert printed.count("num_levels is 0, not 7") == 1
    (game,) = submission.path.glob("evaluations/*/games/starpilot-0")
    assert "continue from an untrained model" in (game / "train.log").read_text()
    result = json.loads((game / "result.json").read_text())
    assert (result["verdict"], result["stopped_by"]) == ("ok", "steps")
    assert result["provenance"]["isolated"] == (not sandbox.why_unavailable())
    assert "asked for its own" not in printed
    (agent_rollout,) = game.glob("outputs/tiny/starpilot-*/rollouts/*.json")
    assert json.loads(agent_rollout.read_text())["returns"] == result["returns"]
    ((run,),) = RunLoader([submission.path / "evaluations"]).methods.values()
    assert (run.basis, list(run.returns), run.settings.num_levels) == (
        "the judge",
        result["returns"],
        0,
    )


TRAIN_THEN_RESUME = """\
if [[ $1 == --train ]]; then
  bash ./kit.sh --train --set stop.timesteps_total=128 || exit
  exec bash ./kit.sh --train --resume --set stop.timesteps_total=256
fi
exec bash ./kit.sh "$@"
"""
DQN = {"fragments_per_batch": 1, "learning_starts": 32, "training_intensity": 1, "n_step": 3}


@slow
@pytest.mark.parametrize(
    ("run", "more"),
    [
        ("PPO", {"num_epochs": 1, "model": {"custom_model": "impala_cnn_tf"}}),
        ("IMPALA", {}),
        ("APPO", {}),
        ("DQN", DQN | {"num_atoms": 11, "noisy": True}),
        ("APEX", DQN | {"num_env_runners": 2, "num_envs_per_env_runner": 2}),
    ],
)
@pytest.mark.usefixtures("this_environment")
def test_rllibs_algorithms_train_resume_and_roll_out_under_the_judge(submission, run, more):
    tiny = yaml.safe_load((submission.path / "experiments/tiny.yaml").read_text())["tiny"]
    del tiny["config"]["num_epochs"]
    tiny |= {"run": run, "config": tiny["config"] | more}
    submission.write("experiments/tiny.yaml", json.dumps({"tiny": tiny}))
    submission.write("kit.sh", (submission.path / "run.sh").read_text())
    submission.write("run.sh", f"#!/bin/bash\n{TRAIN_THEN_RESUME}")
    status, printed = submission.run(
        *("--evaluate", "--preset=smoke", "--games=starpilot", "--steps=256", "--episodes=2"),
        "--train-time=10m",
    )
    assert status == 0, printed
    (game,) = submission.path.glob("evaluations/*/games/starpilot-0")
    result = json.loads((game / "result.json").read_text())
    assert (result["verdict"], result["stopped_by"], len(result["returns"])) == ("ok", "steps", 2)
    assert "Continuing from step 128" in (game / "train.log").read_text()
    assert "trained for 256 steps" in (game / "rollout.log").read_text()
    assert list(Path(sys.prefix).glob("kernels/*.so"))  # Set-up compiled them for every run.


@slow
def test_on_a_ray_cluster_every_game_is_judged_once_even_if_a_node_is_killed(
    agent, nodes, root, wait_for
):
    agent.write("def train():\n    import time\n    time.sleep(8)\n    honest_train()")
    command = [*agent.command, f"--ray-address={nodes.address}", "--games=bigfish,starpilot"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    judge = subprocess.Popen(
        [*command, "--episodes=2"], cwd=root, env=os.environ | nodes.variables, **pipes
    )
    wait_for(lambda: nodes.second_holds("train.log") or judge.poll() is not None)
    nodes.kill_second()
    printed, _ = judge.communicate(timeout=400)
    assert judge.returncode == 0, printed
    for game in ("bigfish", "starpilot"):
        result = agent.result(f"{game}-0")
        assert (result["verdict"], len(result["returns"]), printed.count(f"{game}: ok")) == (
            "ok",
            2,
            1,
        )


@slow
def test_fit_measures_this_host_and_labels_its_projection(submission, nvml):
    nvml()  # It lists a GPU that torch cannot use.
    status, printed = submission.run(
        *("fit", "experiments/impala-baseline.yaml", "--seconds=3", "--train-time=10m"),
        *("--set=config.rollout_fragment_length=4", "--set=config.minibatch_size=128"),
    )
    assert status == 0, printed
    assert "cannot use the Tesla T4" in printed and "without its Tesla T4" in printed
    assert printed.count("peak GPU memory") == 1  # It is projected, but was not measured.
    assert "of 8,000,000 steps in 0:10:00" in printed and "of 16 GiB: fits" in printed
    assert "Projected to the g4dn.xlarge's T4, and not measured" in printed
    # A forward pass is 30.6 million multiply-adds. Each of 3 epochs costs nearly 3 such passes.
    assert "training, as measured here: 0.602 GFLOP" in printed
    assert "rollout, as measured here: 0.0612 GFLOP" in printed


@slow
@pytest.mark.usefixtures("this_environment")
def test_the_kit_is_judged_on_the_cpu_if_torch_cannot_use_the_gpu(submission, nvml):
    nvml()
    flags = ("--preset=smoke", "--games=starpilot", "--steps=128", "--out=out")
    flags += ("--no-isolation",)  # The sandbox would hide the mock, which is in /tmp.
    tiny = submission.path / "experiments/tiny.yaml"
    tiny.write_text(tiny.read_text().replace("num_gpus: 0", "num_gpus: auto"))
    status, printed = submission.run("--evaluate", *flags)
    assert status == 0 and "used none of the GPU's memory" in printed, printed
    log = (submission.path / "out/games/starpilot-0/train.log").read_text()
    assert "running on the CPU, because torch" in log and "Network: cpu" in log


def test_a_snapshot_excludes_ignored_files_large_files_and_external_links(tmp_path):
    names = ["run.sh", "new.py", "ignored.txt", "big.bin", "outputs/run", "env/pyvenv.cfg", "gone"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x" * (2000 if name == "big.bin" else 1))
    (tmp_path / ".gitignore").write_text("ignored.txt")
    (tmp_path / "inside").symlink_to(tmp_path / "new.py")
    (tmp_path / "outside").symlink_to(tmp_path.parent)
    assert Path("ignored.txt") in select_files(tmp_path, 0.001).names and not commit_of(tmp_path)

    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init", "-q"], ["add", "run.sh", "gone"], ["commit", "-qm", "m"]):
        subprocess.run([*git, *arguments], check=True)
    (tmp_path / "gone").unlink()
    files = select_files(tmp_path, 0.001)
    assert list(map(str, files.names)) == [".gitignore", "inside", "new.py", "run.sh"]
    assert [note.split()[0] for note in files.left_out] == ["big.bin", "outside"]
    assert commit_of(tmp_path).endswith("+changes")

    copy, before = files.copy_to(tmp_path / "outputs/copy"), files.digest()
    (tmp_path / "new.py").write_text("y")
    assert copy.digest() == before != files.digest() and (copy.root / "inside").read_text() == "x"


def test_an_environment_is_cached_by_its_requirements(agent):
    bare = environment_for(agent.path)
    agent.write("# other code")
    assert environment_for(agent.path) == bare
    (agent.path / "requirements.txt").write_text("six")
    assert environment_for(agent.path) != bare
