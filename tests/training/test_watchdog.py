"""The parent of a training process explains its crash, ends its hang, and needs no Ray."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.monitor import Progress

PLUGIN = """\
import ctypes, os, re, signal, subprocess, sys, time
from pathlib import Path
from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.runs.callbacks import Callbacks

class Faulty(Callbacks):
    def on_result(self, result):
        if result["training_iteration"] == 2:
            {action}

register_callbacks("faulty", Faulty)
"""
FAULTY = "--set=config.callbacks=faulty"
SLOW_TO_CLOSE = (
    "self.algorithm.cleanup = lambda: time.sleep(4); self.algorithm.spec.run.stop_request.touch()"
)
HOLDS_THE_GIL = "re.match('(a*)*b', 'a' * 99)"


@pytest.fixture
def faulty(submission):
    """`faulty(action)` adds a callback that runs `action` after the second batch."""
    watchdog = submission.path / "procgen_kit/training/watchdog.py"
    shortened = watchdog.read_text().replace("\nGRACE_S = 20.0\n", "\nGRACE_S = 2.0\n")
    assert shortened != watchdog.read_text()
    watchdog.write_text(shortened)
    return lambda action: submission.write("algorithms/faulty.py", PLUGIN.format(action=action))


def assert_failed(submission, status, printed, message):
    assert status == 1 and message in printed and "Traceback" not in printed, printed
    assert re.search(r"Last good checkpoint: .*step-000000064.npz", printed)
    (run,) = RunFolder.newest_first(submission.path / "outputs/tiny")
    assert Progress.read(run).phase == "failed" and not run.stop_request.exists()
    assert submission.survivors() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("1 / 0", "algorithms/faulty.py:9: ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "died of SIGKILL. The usual cause is a lack of memory"),
        ("ctypes.string_at(0)", "died at algorithms/faulty.py:9 of a signal: Segmentation fault"),
        ("sys.exit(0)", "algorithms/faulty.py:9: SystemExit"),
    ],
)
def test_a_crash_is_explained_in_a_line(submission, faulty, action, message):
    faulty(f"subprocess.Popen(['sleep', '999']); {action}")
    assert_failed(submission, *submission.run_warm("--train", "--rollout", FAULTY), message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "hang"), [(signal.SIGTERM, "time.sleep(999)"), (signal.SIGHUP, HOLDS_THE_GIL)]
)
def test_a_signal_ends_a_hung_plugin_and_says_where(submission, faulty, wait_for, number, hang):
    faulty(f"Path('hanging').touch(); {hang}")
    process = submission.start("--train", FAULTY)
    wait_for(lambda: (submission.path / "hanging").exists() or process.poll() is not None)
    process.send_signal(number)
    printed = process.communicate(timeout=300)[0]
    assert_failed(submission, process.returncode, printed, "stuck at algorithms/faulty.py:9")
    assert "more for the run to stop" in printed


def test_the_time_limit_ends_a_hung_plugin(cli, tiny, build, monkeypatch):
    class Hangs(Callbacks):
        """It hangs half a second before the limit, without the test having to wait for that."""

        def on_batch(self, batch):
            Progress("learning", seconds=999.5).write(self.algorithm.spec.run)
            signal.pause()

    register_callbacks("hangs", Hangs)
    monkeypatch.setattr("procgen_kit.training.watchdog.GRACE_S", 2.0)
    build()  # The child is forked from this process, which now has the libraries loaded.
    limits = ("--set=config.callbacks=hangs", "--set=stop.time_total_s=1000")
    status, printed = cli("train", "-f", tiny, *limits)
    assert status == 1 and "it was stuck when it should have stopped" in printed, printed
    assert "in on_batch" in next(tiny.parent.glob("outputs/*/*/errors.log")).read_text()


@pytest.mark.slow
def test_a_plugin_may_be_silent_while_no_stop_is_due_and_may_use_threads_on_import(
    submission, faulty
):
    faulty("time.sleep(4); print('Ray:', __import__('ray').is_initialized())")
    # In a process forked after this import, torch's next parallel operation would hang.
    with (submission.path / "algorithms/faulty.py").open("a") as file:
        file.write("import torch; torch.set_num_threads(2); torch.ones(10**6).exp()\n")
    status, printed = submission.run("--train", FAULTY, OMP_NUM_THREADS="2")
    assert status == 0 and "Ray: False" in printed, printed


WITH_A_WORKER = """\
import multiprocessing
log = open(Path(__file__).with_name("log.txt"), "w")

def end_a_worker():
    ready = multiprocessing.Event()
    worker = multiprocessing.Process(target=lambda: (ready.set(), time.sleep(30)))
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join()
    log.write(str(worker.exitcode))
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["--train", "sweep"])
def test_a_plugin_may_end_its_own_worker_and_leave_a_file_open(submission, faulty, command):
    faulty("end_a_worker()")
    with (submission.path / "algorithms/faulty.py").open("a") as file:
        file.write(WITH_A_WORKER)
    status, printed = submission.run_warm(command, FAULTY)
    assert status == 0, printed
    logs = submission.path.glob("**/algorithms/log.txt")  # A sweep runs a snapshot of the code.
    assert "".join(log.read_text() for log in logs) == str(-signal.SIGTERM)


@pytest.mark.slow
def test_after_its_last_checkpoint_a_run_has_longer_to_exit(submission, faulty):
    faulty(SLOW_TO_CLOSE)
    status, printed = submission.run_warm("--train", FAULTY)
    assert status == 130 and "Interrupted at 128 steps" in printed, printed


@pytest.mark.slow
def test_ctrl_z_suspends_training_and_a_closed_pipe_does_not_stop_it(submission, wait_for):
    process = submission.start("--train", "--set=stop.timesteps_total=1e9")
    next(line for line in process.stdout if line.startswith("Network:"))
    process.stdout.close()
    (child,) = process.children()
    process.send_signal(signal.SIGTSTP)
    wait_for(lambda: process.status() == child.status() == psutil.STATUS_STOPPED)
    (run,) = RunFolder.newest_first(submission.path / "outputs/tiny")
    steps = Progress.read(run).steps
    process.resume()
    wait_for(lambda: Progress.read(run).steps > steps)
    process.terminate()  # It prints its last lines to the closed pipe.
    assert process.wait(300) == 128 + signal.SIGTERM
    assert (
        Progress.read(run).reason == "interrupted" and "Traceback" not in run.errors_log.read_text()
    )


@pytest.mark.parametrize("output", ["| true", ">&-"])
def test_a_command_whose_output_is_closed_prints_no_traceback(submission, output):
    script = f"set -o pipefail; ./run.sh --train --help {output}; ./run.sh init new {output}"
    done = subprocess.run(
        ["bash", "-c", script], cwd=submission.path, env=submission.env, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_ray_s_failure_to_start_is_explained_in_a_line(cli, tiny, monkeypatch):
    monkeypatch.setattr("ray._private.services.GCS_SERVER_EXECUTABLE", os.devnull)
    status, printed = cli("train", "-f", tiny, "--set=config.num_env_runners=1")
    assert status == 1 and "Training failed: Ray failed to start (" in printed, printed
    assert "Traceback" not in printed
