"""Fixtures for all the tests. They use the real engine, real RLlib and real processes."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from evaluator.games import library
from evaluator.judging.set_up import environment_for
from procgen_kit.notes import note_once
from procgen_kit.plugins.libraries import before_importing_ray
from tests.fast_engine import copy_uncompressed

os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests' networks are too small for threads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Spinning would slow the other pytest worker.
for variable in ("EXPERIMENT", "CHECKPOINT", "EPISODES", "OUTPUTS_DIR", "PROCGEN_KIT_SUBMISSION"):
    os.environ.pop(variable, None)
before_importing_ray()
# A background job starts with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("kit", derandomize=True, max_examples=30, deadline=None, database=None)
# For a long search, add --hypothesis-profile=fuzz.
settings.register_profile("fuzz", max_examples=20_000, deadline=None, database=None)
settings.load_profile("kit")

ROOT = Path(__file__).resolve().parents[1]

TINY = """\
tiny:
  run: BatchedPPO
  stop:
    timesteps_total: 256
  config:
    seed: 1
    env_config:
      env_name: starpilot
    model:
      custom_model_config: {channels: [4, 4], hidden_size: 16, zero_value_head: false}
    num_envs_per_env_runner: 4
    rollout_fragment_length: 16
    num_epochs: 2
    minibatch_size: 32
    num_gpus: 0
    precision: fp32
"""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    """Point every process at a fast-starting copy of the engine. xdist's workers inherit it."""
    original = library.engine_folder(Path(sys.prefix))
    if not hasattr(config, "workerinput") and original.exists():
        scratch = tempfile.TemporaryDirectory()
        config.add_cleanup(scratch.cleanup)
        copy_uncompressed(original, Path(scratch.name, "engine"))
        os.environ["PROCGEN_KIT_ENGINE"] = str(Path(scratch.name, "engine"))
        os.environ["ORIGINAL_ENGINE"] = str(original)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if "slow" in item.keywords])
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(autouse=True)
def _notes_are_printed_again():
    note_once.cache_clear()


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def original_engine():
    """Environment variables that select OpenAI's engine as installed, not the fast copy."""
    return {"PROCGEN_KIT_ENGINE": os.environ.get("ORIGINAL_ENGINE", "")}


@pytest.fixture
def tiny(tmp_path):
    """An experiment file that trains in a second."""
    path = tmp_path / "tiny.yaml"
    path.write_text(TINY)
    return path


@pytest.fixture(scope="session")
def registry():
    from procgen_kit.plugins.catalogue import PluginRegistry

    return PluginRegistry(ROOT)


@pytest.fixture
def experiment_from(tiny, registry):
    """`experiment_from("config.lr=0")` is the tiny experiment, checked, with those overrides."""
    from procgen_kit.experiment.experiment import check_experiment
    from procgen_kit.experiment.file import read_experiment, with_overrides

    def make(*overrides, path=tiny):
        _, name, document = read_experiment(path)
        return check_experiment(name, with_overrides(document, overrides), registry)

    return make


@pytest.fixture
def build(tiny, registry, tmp_path):
    """`build(*overrides)` is a run of the tiny experiment, not yet trained, in this process."""
    from procgen_kit.experiment.file import read_experiment
    from procgen_kit.runs.spec import latest_run, new_run, resumed_run
    from procgen_kit.training.run import TrainingRun

    built = []

    def make(*overrides, resume=False, restore=None, fine_tune=None):
        file, overrides, outputs = read_experiment(tiny), list(overrides), tmp_path / "runs"
        if resume:
            spec = resumed_run(file, overrides, latest_run(file, overrides, outputs), registry)
        else:
            spec = new_run(file, overrides, outputs, registry, restore, fine_tune)
        spec.record()
        built.append(TrainingRun(spec))
        return built[-1]

    yield make
    for run in built:
        run.close()


@pytest.fixture
def train(build):
    """Like `build`, but trained until it stops."""
    from procgen_kit.training.loop import train_to_limit

    def make(*overrides, **how):
        run = build(*overrides, **how)
        train_to_limit(run)
        return run

    return make


@pytest.fixture
def emulated_gpu(monkeypatch):
    """An emulated T4 in this process, even if the machine has a real GPU."""
    from tests.emulated_gpu import EmulatedGpu

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with EmulatedGpu() as gpu:
        yield gpu


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """`nvml({...}, {...})` mocks NVIDIA's driver, with one altered T4 for each dict.

    Memory is in MiB. It returns the JSON file of the GPUs, which is read at every query.
    """
    from tests import mock_nvml

    t4 = {"name": "Tesla T4", "memory.total": 15360, "memory.used": 0, "mig": []}
    t4 |= {"driver_version": "580.65.06", "compute_cap": 7.5}
    (folder := tmp_path / "nvidia").mkdir()
    shutil.copy(mock_nvml.__file__, folder / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)  # For `multiprocessing`.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(*changes):
        cards = [
            t4 | {"uuid": f"GPU-{i}a5c-{os.getpid()}"} | each
            for i, each in enumerate(changes or [{}])
        ]
        (folder / "gpus.json").write_text(json.dumps(cards))
        mock_nvml.install(folder, monkeypatch.setattr)
        return folder / "gpus.json"

    return install


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def cache(tmp_path_factory, kernel_cache):
    """An empty cache folder. Only the CPU kernels, which take seconds to compile, are shared."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(kernel_cache)
    return folder


@pytest.fixture
def cli(capfd, tmp_path, cache, monkeypatch):
    """Run a command in this process. Returns its exit status and all that it printed."""
    from procgen_kit.cli.main import main

    monkeypatch.setenv("OUTPUTS_DIR", str(tmp_path / "outputs"))
    monkeypatch.setenv("PROCGEN_KIT_CACHE", str(cache))

    def run(*arguments, submission=ROOT):
        capfd.readouterr()
        try:
            status = main([str(each) for each in arguments], submission=submission)
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capfd.readouterr())

    return run


class Submission:
    """A copy of the starter kit that a test may edit, and whose real commands it may run."""

    def __init__(self, path, cache, fork_server):
        self.path, self._fork_server = path, fork_server
        environment = path.with_name('Ann\'s "own" $venv')
        environment.symlink_to(sys.prefix)
        self.env = {**os.environ, "PROCGEN_KIT_VENV": str(environment), "PYTHONPATH": ""}
        self._sessions = set()
        for name in ("procgen_kit", "evaluator", "models", "envs", "algorithms", "experiments"):
            shutil.copytree(ROOT / name, path / name)
        for pattern in ("aicrowd.json", "run.sh", "*.py", "pyproject.toml", "*.txt"):
            for file in ROOT.glob(pattern):
                shutil.copy(file, path)
        self.env["PROCGEN_KIT_CACHE"] = str(cache)
        self._cache = cache
        # The judge does not pass OMP_NUM_THREADS on to the agent.
        self.write("experiments/tiny.yaml", f"{TINY}    num_cpus_for_main_process: 1\n")
        self.write("aicrowd.json", '{"experiment": "experiments/tiny.yaml"}')

    def reuse_environment(self):
        """Let the judge use this Python environment, which saves minutes of installing another."""
        cached = environment_for(self.path, self._cache)
        cached.parent.mkdir(exist_ok=True)
        cached.symlink_to(sys.prefix)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def start(self, *arguments, **variables):
        process = psutil.Popen(
            [self.path / "run.sh", *map(str, arguments)],
            cwd=self.path,
            env=self.env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._sessions.add(process.pid)
        return process

    def run(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, _ = process.communicate(timeout=600)
        return process.returncode, output

    def run_warm(self, command, *arguments):
        """Like `run`, but skips run.sh and the imports, which take seconds. Not for TensorFlow."""
        folder, output = str(self.path), self.path.with_name("output.txt")
        request = {
            "folder": folder,
            "output": str(output),
            "arguments": [command.removeprefix("--"), *map(str, arguments)],
            "variables": self.env | {"PYTHONPATH": folder, "PROCGEN_KIT_SUBMISSION": folder},
        }
        server = self._fork_server()
        print(json.dumps(request), file=server.stdin, flush=True)
        self._sessions.add(int(server.stdout.readline()))
        return int(server.stdout.readline()), output.read_text()

    def survivors(self):
        """The processes still alive in the session of any command that was started."""
        alive = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) in self._sessions and process.status() != "zombie":
                    alive.append(process)
        return alive


@pytest.fixture(scope="session")
def fork_server():
    """A function that returns the process of tests/fork_server.py, started on the first call."""
    command = [sys.executable, "-m", "tests.fork_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options = {"cwd": ROOT, "env": dict(os.environ), **pipes}
    with ExitStack() as stack:
        yield functools.cache(lambda: stack.enter_context(subprocess.Popen(command, **options)))


@pytest.fixture
def submission(tmp_path, cache, fork_server):
    copy = Submission(tmp_path / "my submission", cache, fork_server)
    yield copy
    for process in copy.survivors():
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def small_disk(tmp_path):
    """`small_disk(size)` mounts a real file system of that size, or resizes it."""
    (folder := tmp_path / "disk").mkdir()

    def mount(size):
        options = f"{'remount,' if folder.is_mount() else ''}size={size}"
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]).returncode:
            pytest.skip("this account cannot mount a file system")
        return folder

    yield mount
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def browser_page():
    """A tab of a real browser. A console error or a request to the network fails the test."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.requests, errors = [], []
        page.on("request", lambda request: page.requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        yield page
        assert errors == [] and all(url.startswith(("file:", "data:")) for url in page.requests)


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)
        return result

    return wait


TWO_NODES = """\
import os, sys, tempfile
from ray.cluster_utils import Cluster

with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
    os.environ["RAY_TMPDIR"] = scratch  # Or Ray notes the address in a folder that may not exist.
    small = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    head = {**small, "include_dashboard": False}
    cluster = Cluster(True, head_node_args=head)
    node = cluster.add_node(**small)
    print(cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""


class Nodes:
    def __init__(self, address, raylet, variables):
        self.address, self.variables, self._second = address, variables, psutil.Process(int(raylet))

    def second_holds(self, suffix):
        """Whether a process of the second node has such a file open."""
        try:
            files = [f.path for p in self._second.children(True) for f in p.open_files()]
        except psutil.Error:
            return False
        return any(path.endswith(suffix) for path in files)

    def kill_second(self):
        for process in [self._second, *self._second.children(True)]:
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def nodes(tmp_path, request):
    """A two-node Ray cluster, started outside the submission's folder as a remote one would be."""
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "token-of-this-test"}
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On the loopback address only.
    variables["RAY_USAGE_STATS_ENABLED"] = "0"
    own = {"PYTHONPATH": "", "RAY_health_check_period_ms": "1000"} | getattr(request, "param", {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", TWO_NODES]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables | own, **pipes) as head:
        yield Nodes(*head.stdout.readline().split(), variables)
