"""Launch the programs under test, and time them against each other on a machine whose speed drifts.

The programs are interleaved: each runs for a turn of a few seconds while the others are suspended,
so that drift affects all of them equally. A program's clock runs only during its own turns.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import yaml

from evaluator.documents.storage import cache_folder
from evaluator.games import library
from evaluator.limits.capacity import count_cpus
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import Progress

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = ("rllib_torch", "rllib_tf", "sb3", "single_file")
LIMITS = ("network", "engine", "roof")
P = TypeVar("P", bound="Program")

# PyTorch's tuning guide recommends an allocator that keeps freed pages. The kit does the same.
_KEEP_PAGES = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**31 - 1))
_PEERS_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # By default, TensorFlow enables oneDNN only on newer CPUs.
    "TF_USE_LEGACY_KERAS": "1",
}
_PROGRESS = "out/games/*/outputs/*/*/progress.json"  # The layout of `evaluate --out`.


class ProgressPoint(NamedTuple):
    time: float
    steps: float


class Memory(NamedTuple):
    """One measurement of the memory of all of a program's processes, in GB."""

    time: float
    total: float
    """PSS, in which a page that several processes share is split among them."""
    anonymous: float
    """The memory not backed by files, which other programs therefore cannot affect."""


class Program:
    """A running program that reports its progress through `progress_log.py`."""

    def __init__(
        self, name: str, command: Sequence[object], folder: Path, variables: Mapping[str, str]
    ) -> None:
        """Start the program, wait for its first step, and suspend it."""
        self.name, self.folder, self.launched = name, folder, time.time()
        self.memory: list[Memory] = []  # Measured after each turn.
        self._turns: list[tuple[float, float]] = []
        folder.mkdir()
        with (folder / "log").open("w") as log:
            self._root = psutil.Popen(
                list(map(str, command)),
                env=os.environ | dict(variables),
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._processes: list[psutil.Process] = [self._root]
        try:
            while not self._has_started():
                self._exit_if_ended()
                time.sleep(0.1)
        except BaseException:
            self.close()
            raise
        self._suspend(self.launched)

    def progress(self) -> list[ProgressPoint]:
        path = self.folder / "progress.log"
        lines = path.read_text().splitlines() if path.exists() else []
        return [ProgressPoint(*map(float, line.split())) for line in lines]

    def run_turn(self, seconds: float) -> None:
        began = time.time()
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(seconds)
        self._exit_if_ended()
        self._suspend(began)

    def running_time(self, moment: float) -> float:
        """Return how long the program had run by `moment`, excluding time spent suspended."""
        return sum(min(end, moment) - start for start, end in self._turns if start < moment)

    def speed(self, first: ProgressPoint, last: ProgressPoint) -> float:
        seconds = self.running_time(last.time) - self.running_time(first.time)
        return (last.steps - first.steps) / seconds

    @property
    def startup_seconds(self) -> float:
        return self.progress()[0].time - self.launched

    def close(self) -> None:
        for process in self._process_tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._root.wait()

    def _has_started(self) -> bool:
        return bool(self.progress())

    def _process_tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._processes = [self._root, *self._root.children(recursive=True)]
        return self._processes

    def _suspend(self, began: float) -> None:
        processes, total, anonymous = self._process_tree(), 0, 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self._turns.append((began, time.time()))
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                info = process.memory_full_info()
                total, anonymous = total + info.pss, anonymous + info.rss - info.shared
        self.memory.append(Memory(time.time(), total / 1e9, anonymous / 1e9))

    def _exit_if_ended(self) -> None:
        if self._root.poll() is not None:
            sys.exit(f"{self.name} ended early:\n{(self.folder / 'log').read_text()[-3000:]}")


class KitProgram(Program):
    """The kit's own training command, which writes its run folder under `folder/out`."""

    @property
    def run(self) -> RunFolder:
        return RunFolder(next(self.folder.glob(_PROGRESS)).parent)

    def progress(self) -> list[ProgressPoint]:
        """Time each batch between metrics rows, so that checkpointing and logging are included."""
        rows, start = read_metrics(self.run.path), self.run.record()["started"]
        points = [(row["time_total_s"] - row["time_this_iter_s"], 0) for row in rows[:1]]
        points += [(row["time_total_s"], row["timesteps_total"]) for row in rows]
        return [ProgressPoint(start + seconds, steps) for seconds, steps in points]

    @property
    def startup_seconds(self) -> float:
        """The time from the training command's start, which excludes the evaluator's set-up."""
        return self.progress()[0].time - self.run.record()["started"]

    def _has_started(self) -> bool:
        return any(self.folder.glob(_PROGRESS)) and Progress.read(self.run).steps > 0


def interleave(turns: Mapping[Program, float], batches: int) -> dict[Program, list[ProgressPoint]]:
    """Run programs in turns of the given seconds until all do `batches`. Return their progress.

    Each program first finishes its current batch, so that warm-up is never timed.
    """
    first = {}
    for program in turns:
        first[program] = max(1, len(program.progress()))
        while len(program.progress()) <= first[program]:
            program.run_turn(0.5)
    while any(len(each.progress()) <= start + batches for each, start in first.items()):
        for program, seconds in turns.items():
            program.run_turn(seconds)
    return {each: each.progress()[start:] for each, start in first.items()}


def resolve_setup(overrides: list[str]) -> dict[str, Any]:
    """Describe the experiment (the baseline on starpilot, with no stop) and this machine.

    A child process does the imports that this needs, so that the calling process stays small.
    """
    overrides = ["config.env_config.env_name=starpilot", "stop={timesteps_total: null}", *overrides]
    command = [sys.executable, __file__, *overrides]
    variables = os.environ | {"PYTHONPATH": _python_path(ROOT)}
    child = subprocess.run(command, env=variables, stdout=subprocess.PIPE)
    if child.returncode:
        sys.exit(child.returncode)
    return json.loads(child.stdout.splitlines()[-1])


def recipe_json(setup: dict[str, Any]) -> str:
    """Return the input of `progress_log.parse_recipe`, with all runners' envs in one process."""
    recipe = setup["experiment"]["config"] | setup["machine"]
    recipe["num_envs_per_env_runner"] *= max(1, recipe["num_env_runners"])
    return json.dumps(recipe)


class Launcher(ExitStack):
    """Starts the programs to benchmark, one at a time, and kills them all on exit."""

    def __init__(self, overrides: list[str]) -> None:
        super().__init__()
        self.setup = resolve_setup(overrides)
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self._file = self._folder / "benchmark.yaml"
        self._file.write_text(yaml.safe_dump({"benchmark": self.setup["experiment"]}))

    def start_kit(self, name: str = "kit", *overrides: str) -> KitProgram:
        folder = self._folder / name
        command = [sys.executable, ROOT / "train.py", f"-f{self._file}"]
        command += [f"--local-dir={folder}/out/games/own/outputs"]
        command += [f"--set={override}" for override in overrides]
        return self._start(KitProgram, name, command)

    def start_recipe(self, name: str, checkout: Path, threads: int) -> KitProgram:
        """Train a checkout's `cpu.yaml`, with that checkout's code."""
        command = [sys.executable, checkout / "train.py", f"-f{checkout}/experiments/cpu.yaml"]
        command += ["--seed=1", f"--set=config.num_cpus_for_main_process={threads}"]
        command += [f"--local-dir={self._folder / name}/out/games/own/outputs"]
        variables = {"PYTHONPATH": _python_path(checkout), "PROCGEN_KIT_SUBMISSION": str(checkout)}
        return self._start(KitProgram, name, command, **variables)

    def start_judged(self) -> KitProgram:
        submission = self._folder / "submission"
        folders = ("procgen_kit", "evaluator", "models", "envs", "algorithms")
        parts = [*folders, "run.sh", "train.py", "rollout.py", "aicrowd.json", "pyproject.toml"]
        submission.mkdir()
        parts += ["README.md", "requirements.txt", "constraints.txt"]
        subprocess.run(["cp", "-r", *parts, self._file, submission], cwd=ROOT, check=True)
        command = [sys.executable, "-m", "procgen_kit", "evaluate", submission, "--steps=1e9"]
        command += [f"--experiment={submission / self._file.name}", "--train-time=1e6"]
        command += [f"--games={self.setup['experiment']['config']['env_config']['env_name']}"]
        return self._start(KitProgram, "judged", [*command, f"--out={self._folder}/judged/out"])

    def start_limit(self, name: str) -> Program:
        command = [sys.executable, HERE / "limits.py", *self._arguments(name), name]
        return self._start(Program, name, command, RLLIB_TEST_NO_TF_IMPORT="1")

    def start_peer(self, name: str, python: Path, keep_pages: bool) -> Program:
        path = _python_path(HERE, library.engine_folder(Path(sys.prefix)))
        variables = _PEERS_VARIABLES | {"PYTHONPATH": path, "HOME": str(self._folder / name)}
        variables |= _KEEP_PAGES if keep_pages else {}
        variables |= {} if name == "rllib_tf" else {"RLLIB_TEST_NO_TF_IMPORT": "1"}
        command = [python, "-P", "-m", f"peers.{name}", *self._arguments(name)]
        return self._start(Program, name, command, **variables)

    def _arguments(self, name: str) -> list[object]:
        return [recipe_json(self.setup), self._folder / name / "progress.log"]

    def _start(self, kind: type[P], name: str, command: list[Any], **variables: str) -> P:
        print(f"Starting {name}", file=sys.stderr, flush=True)
        variables = {"PYTHONPATH": _python_path(ROOT)} | variables
        started = kind(name, command, self._folder / name, variables)
        self.callback(started.close)
        return started


def peers_python() -> Path:
    """Return the Python of the peers' separate virtual environment, creating it on first use."""
    requirements = HERE / "peers/requirements.txt", ROOT / "constraints.txt"
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, requirements))).hexdigest()[:16]
    folder = cache_folder() / "peers" / digest
    python, done = folder / "bin/python", folder / "installed"
    if not done.exists():
        print(f"Installing the peers into {folder}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = ["-m", "pip", "install", "-q", f"-r{requirements[0]}", f"-c{requirements[1]}"]
        subprocess.run([python, *install], check=True)
        done.touch()
    return python


def _python_path(*first: Path) -> str:
    """Prepend to PYTHONPATH, which on an offline machine may be how Ray and procgen are found."""
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get("PYTHONPATH")]))


def _print_setup(overrides: list[str]) -> None:
    from procgen_kit.plugins.libraries import before_importing_ray

    before_importing_ray()
    import torch

    from evaluator.documents.errors import Failure
    from procgen_kit.experiment.experiment import check_experiment
    from procgen_kit.experiment.file import read_experiment, with_overrides
    from procgen_kit.learning.execution.config import fastest_precision
    from procgen_kit.learning.execution.gpu_check import choose_gpu_share
    from procgen_kit.learning.execution.hardware import choose_threads
    from procgen_kit.plugins.catalogue import PluginRegistry

    _, name, document = read_experiment(ROOT / "experiments/impala-baseline.yaml")
    try:
        document = with_overrides(document, overrides)
        experiment = check_experiment(name, document, PluginRegistry(ROOT))
    except Failure as failure:
        sys.exit(str(failure))
    threads = choose_threads(experiment.config, count_cpus()).network
    with redirect_stdout(sys.stderr):  # The caller reads standard output as JSON.
        gpus = choose_gpu_share(experiment.config)
    device = torch.device("cuda" if gpus else "cpu")
    machine = {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "gpu": torch.cuda.get_device_name() if gpus else None,
        "device": device.type,
        "threads": threads,
        "fastest_precision": fastest_precision(device),
    }
    print(json.dumps({"experiment": experiment.resolved(), "machine": machine}))


if __name__ == "__main__":
    _print_setup(sys.argv[1:])
