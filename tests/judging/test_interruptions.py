"""An interrupted evaluation charges every step, and repeats no finished training."""

import json
import os
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest

from evaluator.judging.folder import PROGRESS, EvaluationFolder
from evaluator.judging.game import store_memory_kill
from evaluator.judging.task import GameTask
from evaluator.proxy.ledger import LEDGER
from evaluator.rules.manifest import read_manifest
from procgen_kit.runs.metrics import read_metrics

pytestmark = pytest.mark.slow

# Logs each start, and then waits to be killed, unless `go-<phase>` exists.
PAUSING_AGENT = """
    import json

    def log_start(envs):
        budget = client.budget()
        start = {
            "phase": sys.argv[1],
            "resume": os.environ.get("PROCGEN_KIT_RESUME"),
            "steps_left": min(budget.steps, 1e9),
            "seconds_left": budget.seconds,
            "first_frames": int(envs.reset()[0].sum()),
            "kept": sorted(path.name for path in Path().glob("*.saved")),
        }
        with (outputs / "starts").open("a") as log:
            print(json.dumps(start), file=log)
        if start["phase"] == "rollout":
            print(json.dumps(start | {"remembered": [p.exists() for p in notes]}))
            [path.touch() for path in notes]

    notes = [each / "seen" for each in (outputs, Path(), Path.home(), Path(os.environ["TMPDIR"]))]

    def pause():
        if not (outputs / f"go-{sys.argv[1]}").exists():
            (outputs / "paused").touch()
            time.sleep(600)

    def train():
        envs = client.make_vec(2)
        log_start(envs)
        print("training", flush=True)
        if "PROCGEN_KIT_RESUME" not in os.environ:
            memory = np.ones(200_000_000, np.uint8)
            for _ in range(20):
                envs.step([4, 4])
            time.sleep(3)
        pause()
        with suppress(client.BudgetSpent):
            while True:
                envs.step([4, 4])
        Path("weights.saved").touch()

    def rollout():
        envs = client.make_vec(2)
        log_start(envs)
        pause()
        honest_rollout(envs)
    """


@pytest.fixture
def interrupt(agent, root, wait_for):
    """Run the evaluation until the agent pauses, then kill the judge, and the server if asked."""

    def run(server_too=False):
        paused = agent.out / "games/starpilot-0/outputs/paused"
        paused.unlink(missing_ok=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(agent.command, cwd=root, **pipes) as judge:
            wait_for(lambda: paused.exists() or judge.poll() is not None)
            assert judge.poll() is None, judge.communicate()[0]
            if server_too:
                psutil.Process(judge.pid).suspend()
                (server,) = [
                    p for p in agent.survivors() if "evaluator.proxy.server" in p.cmdline()
                ]
                server.kill()
            judge.kill()
        wait_for(lambda: not agent.survivors(), seconds=30)

    agent.write(PAUSING_AGENT, steps=1000, train_time=300)
    (agent.path / "aicrowd.json").write_text('{"resumable": true}')
    return run


def allow(agent, *phases):
    for phase in phases:
        for outputs in (agent.out / "games/starpilot-0").glob("**/outputs"):  # And its saved copy.
            (outputs / f"go-{phase}").touch()


def rollout_starts(agent):
    lines = (agent.out / "games/starpilot-0/rollout.log").read_text().splitlines()
    return list(map(json.loads, lines))


def starts(agent):
    lines = (agent.out / "games/starpilot-0/outputs/starts").read_text().splitlines()
    return list(map(json.loads, lines))


def test_kills_in_training_and_in_rollout_refund_nothing_and_repeat_no_training(
    agent, interrupt, cli
):
    interrupt()
    allow(agent, "train")
    interrupt()
    allow(agent, "rollout")
    status, printed = cli(*agent.arguments)
    assert status == 0, printed

    (first, second, _), (rollout, repeated) = starts(agent), rollout_starts(agent)
    assert [each["resume"] for each in (first, second, rollout, repeated)] == [
        None,
        "true",
        None,
        None,
    ]
    assert (first["steps_left"], second["steps_left"]) == (1000, 960)
    assert second["seconds_left"] < first["seconds_left"] - 3
    assert len({each["first_frames"] for each in starts(agent)}) == 3
    assert rollout["first_frames"] == repeated["first_frames"]
    assert repeated["remembered"] == [False] * 4
    assert rollout["kept"] == repeated["kept"] == ["weights.saved"]

    result = agent.result()
    training = result["training"]
    assert (result["verdict"], result["stopped_by"], len(result["returns"])) == ("ok", "steps", 6)
    assert training["steps"] == 1000 and training["seconds"] >= 300 - second["seconds_left"]
    assert training["peak_memory_gib"] > 0.2  # Only the first attempt used so much.
    assert "Training was interrupted once" in printed and "rollout was interrupted once" in printed
    game = agent.out / "games/starpilot-0"
    assert (game / "train.log").read_text() == "training\ntraining\n"
    assert {p.name for p in game.iterdir()} == {
        "curves.json",
        "outputs",
        "videos",
        "result.json",
        "train.log",
        "rollout.log",
    }


def test_steps_stay_charged_when_the_env_server_is_killed_too(agent, interrupt, cli):
    interrupt(server_too=True)
    allow(agent, "train", "rollout")
    assert cli(*agent.arguments)[0] == 0
    first, second, _ = starts(agent)
    assert 960 - 256 <= second["steps_left"] <= 960  # One reserved block may go unused.
    assert second["seconds_left"] < first["seconds_left"] - 3


@pytest.mark.parametrize("why", ["not resumable", "no ledger", "damaged ledger"])
def test_training_that_cannot_be_charged_starts_again_without_its_files(agent, interrupt, why):
    if why == "not resumable":
        (agent.path / "aicrowd.json").unlink()
    interrupt()
    ledger = agent.out / "games/starpilot-0/work/ledger.json"
    if why == "no ledger":
        ledger.unlink()
    if why == "damaged ledger":
        ledger.write_text("{")
    interrupt()
    assert [(each["resume"], each["steps_left"]) for each in starts(agent)] == [(None, 1000)]


def test_a_finished_training_is_kept_even_if_the_submission_is_not_resumable(agent, interrupt, cli):
    (agent.path / "aicrowd.json").unlink()
    agent.write(f"{PAUSING_AGENT}\n    (outputs / 'go-train').touch()", steps=1000)
    interrupt()
    allow(agent, "rollout")
    assert cli(*agent.arguments)[0] == 0
    assert [each["phase"] for each in starts(agent)] == ["train", "rollout"]
    assert len(rollout_starts(agent)) == 2


def test_an_interruption_does_not_erase_a_broken_rule(agent, interrupt, cli):
    interrupt()
    ledger = agent.out / "games/starpilot-0/work/ledger.json"
    LEDGER.write(ledger, LEDGER.read(ledger) | {"violation": "an action was out of range."})
    allow(agent, "train", "rollout")
    assert cli(*agent.arguments)[0] == 1 and agent.result()["verdict"] == "rule broken"


def test_a_training_that_had_reached_a_limit_gets_only_the_grace_time(agent, interrupt, cli):
    agent.write(PAUSING_AGENT, steps=1000, train_time=300, grace_time=30)
    interrupt()
    ledger = agent.out / "games/starpilot-0/work/ledger.json"
    LEDGER.write(ledger, LEDGER.read(ledger) | {"ended_by": "steps"})
    allow(agent, "train", "rollout")
    assert cli(*agent.arguments)[0] == 0
    assert starts(agent)[1]["steps_left"] == 0 and starts(agent)[1]["seconds_left"] <= 30


@pytest.mark.usefixtures("this_environment")
def test_the_kit_continues_from_its_checkpoint(submission, wait_for, root):
    assert read_manifest(root).resumable
    submission.write("aicrowd.json", '{"experiment": "experiments/tiny.yaml", "resumable": true}')
    tiny = submission.path / "experiments/tiny.yaml"
    schedule = "    schedule_by: budget\n    lr_schedule: [[0, 1e-3], [1, 0]]\n"
    tiny.write_text(tiny.read_text().replace("total: 256", "total: 1e6") + schedule)
    command = "--evaluate", "--preset=smoke", "--games=starpilot", "--steps=6400", "--out=out"
    game = submission.path / "out/games/starpilot-0"
    judge = submission.start(*command)
    wait_for(lambda: list(game.glob("outputs/*/*/checkpoints/step-*")) or judge.poll() is not None)
    judge.kill()
    judge.communicate()

    status, printed = submission.run(*command)
    assert status == 0 and "Training was interrupted once" in printed, printed
    assert "Continuing from step" in (game / "train.log").read_text()
    result = json.loads((game / "result.json").read_text())
    (run,) = game.glob("outputs/tiny/*")
    last = read_metrics(run)[-1]
    assert last["timesteps_total"] <= result["training"]["steps"] > 6400 - 64
    assert last["learner"]["cur_lr"] < 3e-5  # The schedule ends with the judge's budget.


STEPS_THEN_WAITS = """
    def train():
        envs = client.make_vec(2)
        (outputs / "started").touch()
        while not (outputs / "go").exists():
            time.sleep(0.05)
        for _ in range(50):
            print("x" * 10_000)  # More than a pipe holds.
            envs.step([4, 4])
        (outputs / "stepped").touch()
    """


@pytest.mark.parametrize("whole_tree", [False, True], ids=["the command", "every process"])
def test_a_suspension_costs_the_agent_nothing(agent, root, wait_for, whole_tree):
    agent.write(STEPS_THEN_WAITS, train_time=8, episodes=2)
    outputs = agent.out / "games/starpilot-0/outputs"
    with psutil.Popen(agent.command, cwd=root, stdout=subprocess.DEVNULL) as judge:
        wait_for((outputs / "started").exists)
        stopped = [judge, *(judge.children(recursive=True) if whole_tree else ())]
        try:
            for process in stopped:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            (outputs / "go").touch()
            if whole_tree:
                time.sleep(12)  # Longer than the time limit and the grace time.
            else:
                wait_for((outputs.parent / "result.json").exists, seconds=60)
        finally:
            for process in stopped:
                with suppress(psutil.NoSuchProcess):
                    process.resume()
    result = agent.result()
    assert (result["verdict"], result["stopped_by"], result["detail"]) == ("ok", "steps", "")


def test_a_training_whose_record_is_damaged_is_set_aside(agent, interrupt, cli):
    agent.write(f"{PAUSING_AGENT}\n    (outputs / 'go-train').touch()", steps=1000)
    interrupt()
    (agent.out / "games/starpilot-0/work/attempts.json").write_text("{")
    interrupt()
    assert len(list(agent.out.glob("superseded/starpilot-0-*/outputs/starts"))) == 1

    (agent.out / "evaluation.json").unlink()
    status, printed = cli(*agent.arguments)
    assert status == 2 and "has lost its evaluation.json" in printed
    assert (agent.out / "snapshot/agent.py").exists()


@pytest.mark.parametrize(("peak", "verdict"), [(0.45, "out of memory"), (0.1, "evaluator's fault")])
def test_a_run_that_ray_killed_for_memory_is_judged_by_its_last_peak(
    agent, interrupt, peak, verdict
):
    interrupt()
    folder = EvaluationFolder(agent.out)
    progress = {"phase": "train", "steps": 40, "episodes": 0, "seconds": 3, "memory_gib": peak}
    PROGRESS.write(folder.game("starpilot", 0) / "progress.json", progress)
    task = GameTask(folder, folder.record(), "starpilot", 0, agent.top, 1)
    store_memory_kill(task, threading.Event())
    assert agent.result()["verdict"] == verdict


KILLS_EVERY_TASK = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}


@pytest.mark.parametrize("nodes", [KILLS_EVERY_TASK], indirect=True)
def test_ray_does_not_retry_a_run_that_its_memory_monitor_killed_for_ever(agent, nodes, root):
    agent.write("def train(): time.sleep(600)")
    command = [*agent.command, f"--ray-address={nodes.address}"]
    options = {"cwd": root, "env": os.environ | nodes.variables, "capture_output": True}
    done = subprocess.run(command, timeout=200, **options)
    assert done.returncode == 1 and "the host ran out of memory" in agent.result()["detail"]
