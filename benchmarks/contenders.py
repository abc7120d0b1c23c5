"""The command line of everything that the benchmarks race, for one experiment."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import yaml
from racing import Contender, KitContender

from evaluator.documents.storage import cache_folder
from evaluator.games import library

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = ("rllib_torch", "rllib_tf", "sb3", "single_file")
LIMITS = ("network", "engine", "roof")
C = TypeVar("C", bound=Contender)

# PyTorch's tuning guide asks for an allocator that keeps its pages. This is the kit's own way.
_KEEP_PAGES = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**31 - 1))
_PEERS_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # By default it is on only for the newer CPUs.
    "TF_USE_LEGACY_KERAS": "1",
}


def resolved(overrides: list[str]) -> dict[str, Any]:
    """The baseline on starpilot, with no end. Read in another process, to keep this one small."""
    overrides = ["config.env_config.env_name=starpilot", "stop={timesteps_total: null}", *overrides]
    command = [sys.executable, __file__, *overrides]
    variables = os.environ | {"PYTHONPATH": _python_path(ROOT)}
    asked = subprocess.run(command, env=variables, stdout=subprocess.PIPE)
    if asked.returncode:
        sys.exit(asked.returncode)
    return json.loads(asked.stdout.splitlines()[-1])


def recipe_text(facts: dict[str, Any]) -> str:
    """What `marks.read_recipe` reads. All of the runners' envs go to the one process."""
    recipe = facts["experiment"]["config"] | facts["machine"]
    recipe["num_envs_per_env_runner"] *= max(1, recipe["num_env_runners"])
    return json.dumps(recipe)


class Field(ExitStack):
    """Starts contenders, one at a time, and ends them all on leaving."""

    def __init__(self, overrides: list[str]) -> None:
        super().__init__()
        self.facts = resolved(overrides)
        self._top = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="race-")))
        self._file = self._top / "benchmark.yaml"
        self._file.write_text(yaml.safe_dump({"benchmark": self.facts["experiment"]}))

    def kit(self, name: str = "kit", *overrides: str) -> KitContender:
        folder = self._top / name
        command = [sys.executable, ROOT / "train.py", f"-f{self._file}"]
        command += [
            f"--local-dir={folder}/out/games/own/outputs",
            *(f"--set={o}" for o in overrides),
        ]
        return self._start(KitContender, name, command)

    def judged(self) -> KitContender:
        submission = self._top / "submission"
        folders = ("procgen_kit", "evaluator", "models", "envs", "algorithms")
        parts = [*folders, "run.sh", "train.py", "rollout.py", "aicrowd.json", "pyproject.toml"]
        submission.mkdir()
        parts += ["README.md", "requirements.txt", "constraints.txt"]
        subprocess.run(["cp", "-r", *parts, self._file, submission], cwd=ROOT, check=True)
        command = [sys.executable, "-m", "procgen_kit", "evaluate", submission, "--steps=1e9"]
        command += [f"--experiment={submission / self._file.name}", "--train-time=1e6"]
        command += [f"--games={self.facts['experiment']['config']['env_config']['env_name']}"]
        return self._start(KitContender, "judged", [*command, f"--out={self._top}/judged/out"])

    def limit(self, name: str) -> Contender:
        command = [sys.executable, HERE / "limits.py", *self._orders(name), name]
        return self._start(Contender, name, command, RLLIB_TEST_NO_TF_IMPORT="1")

    def peer(self, name: str, python: Path, keep_pages: bool) -> Contender:
        path = _python_path(HERE, library.engine_folder(Path(sys.prefix)))
        variables = _PEERS_VARIABLES | {"PYTHONPATH": path, "HOME": str(self._top / name)}
        variables |= _KEEP_PAGES if keep_pages else {}
        variables |= {} if name == "rllib_tf" else {"RLLIB_TEST_NO_TF_IMPORT": "1"}
        command = [python, "-P", "-m", f"peers.{name}", *self._orders(name)]
        return self._start(Contender, name, command, **variables)

    def _orders(self, name: str) -> list[object]:
        return [recipe_text(self.facts), self._top / name / "marks"]

    def _start(self, kind: type[C], name: str, command: list[Any], **variables: str) -> C:
        print(f"Starting {name}", file=sys.stderr, flush=True)
        variables = {"PYTHONPATH": _python_path(ROOT)} | variables
        started = kind(name, command, self._top / name, variables)
        self.callback(started.close)
        return started


def peers_python() -> Path:
    """An environment apart from the kit's, made on first use."""
    lists = HERE / "peers/requirements.txt", ROOT / "constraints.txt"
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, lists))).hexdigest()[:16]
    folder = cache_folder() / "peers" / digest
    python, done = folder / "bin/python", folder / "installed"
    if not done.exists():
        print(f"Installing the peers into {folder}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = ["-m", "pip", "install", "-q", f"-r{lists[0]}", f"-c{lists[1]}"]
        subprocess.run([python, *install], check=True)
        done.touch()
    return python


def _python_path(*first: Path) -> str:
    """On a machine with no network, Ray and the engine may come by the inherited path alone."""
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get("PYTHONPATH")]))


def _print_facts(overrides: list[str]) -> None:
    from procgen_kit.plugins.libraries import before_importing_ray

    before_importing_ray()
    import torch

    from evaluator.documents.errors import Failure
    from procgen_kit.experiment.experiment import check_experiment
    from procgen_kit.experiment.file import read_experiment, with_overrides
    from procgen_kit.learning.execution.config import fastest_precision
    from procgen_kit.learning.execution.hardware import choose_resources, local_hardware
    from procgen_kit.plugins.catalogue import PluginRegistry

    _, name, document = read_experiment(ROOT / "experiments/impala-baseline.yaml")
    try:
        experiment = check_experiment(
            name, with_overrides(document, overrides), PluginRegistry(ROOT)
        )
    except Failure as failure:
        sys.exit(str(failure))
    threads, gpus = choose_resources(experiment.config, *local_hardware())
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
    _print_facts(sys.argv[1:])
