"""Training's steps/s and memory, beside the limit set by its tuned network's passes alone.

    .venv/bin/python benchmarks/training.py [--batches 3] [--set KEY=VALUE] [--json FILE]

Training is the real command, under Tune. Timings on shared machines drift, so the two are
interleaved: every few seconds the trial is suspended while the network alone runs in this
process, and that time is taken off training's. Exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, NamedTuple

import psutil
import torch

from procgen_kit.experiment.experiment import check
from procgen_kit.experiment.file import read_experiment, with_overrides
from procgen_kit.learning.hardware import choose_tuning, local_hardware, prepare_process, resources
from procgen_kit.learning.network import Columns, Network
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.rllib.environment import before_importing_ray
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.progress import Progress

ROOT = Path(__file__).resolve().parents[1]
BASELINE = ROOT / "experiments" / "impala-baseline.yaml"
LEAST_RATIO, MOST_GB = 0.9, 2.5
TRAINING_S, ALONE_S = 4.0, 2.0


class NetworkAlone:
    """The baseline's passes with nothing around them: no games, no loss, no optimiser."""

    def __init__(self, overrides: list[str]) -> None:
        name, document = read_experiment(BASELINE)
        settings = check(name, with_overrides(document, overrides), Catalogue(ROOT)).config
        from models.impala_cnn_torch import Impala, ImpalaOptions

        cpus, gpus = resources(settings, *local_hardware())
        prepare_process(cpus)
        device = torch.device("cuda" if gpus else "cpu")
        options = ImpalaOptions(**settings.model.custom_model_config)
        model = Impala((64, 64, 3), 15, options).to(device)
        tuning = choose_tuning(settings, model, device)
        self.network = Network(model, lambda columns: model(columns["obs"]), device, tuning)
        keys = settings.model_dump()
        self._envs, self._epochs = settings.num_envs_per_env_runner, keys["num_epochs"]
        # Rows enough for the micro-batches to be the same as in training.
        count = max(self._envs, tuning.micro_batch_size or keys["minibatch_size"])
        self._frames = torch.randint(0, 256, (count, 64, 64, 3), dtype=torch.uint8, device=device)

    def run(self, seconds: float) -> int:
        """Act once and learn `num_epochs` times on each step. Returns the steps done."""
        steps, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            for frames in self._frames.split(self._envs):
                self.network.act({"obs": frames})
            for _ in range(self._epochs):
                self.network.backward(self._loss, {"obs": self._frames})["total_loss"].item()
            steps += len(self._frames)
        return steps

    def _loss(self, columns: Columns) -> dict[str, torch.Tensor]:
        logits, values = self.network(columns)
        return {"total_loss": logits.sum(-1) + values}


class Pause(NamedTuple):
    """A stretch of wall-clock time with training suspended."""

    start: float
    end: float
    alone_steps: int
    alone_seconds: float
    memory_gb: float


def memory_gb(processes: list[psutil.Process]) -> float:
    """Shared pages are counted once, and those shared with this process are counted in full."""
    own = psutil.Process().memory_full_info()
    total = own.pss - own.uss
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e9


def pause(training: psutil.Process, alone: NetworkAlone) -> Pause:
    processes = [training, *training.children(recursive=True)]
    trial = next(each for each in processes if each.name().startswith("ray::Batched"))
    start = time.time()
    trial.suspend()
    try:
        memory, began = memory_gb(processes), time.perf_counter()
        steps = alone.run(ALONE_S)
        return Pause(start, time.time(), steps, time.perf_counter() - began, memory)
    finally:
        trial.resume()


def measure(overrides: list[str], batches: int, outputs: Path) -> dict[str, Any]:
    alone = NetworkAlone(overrides)
    alone.run(ALONE_S)
    # One batch more than is measured, so that the trial is never caught in the act of exiting.
    overrides = [*overrides, "stop.time_total_s=null", f"stop.training_iteration={batches + 1}"]
    command = [sys.executable, str(ROOT / "train.py"), f"-f{BASELINE}", f"--local-dir={outputs}"]
    pauses: list[Pause] = []
    rows: list[dict[str, Any]] = []
    with psutil.Popen([*command, *(f"--set={o}" for o in overrides)], stdout=DEVNULL) as training:
        try:
            while len(rows) < batches:
                time.sleep(TRAINING_S)
                if training.poll() is not None:
                    sys.exit("Training ended early.")
                for run in RunFolder.newest_first(outputs / "impala-baseline"):
                    if Progress.read(run).phase != "starting":
                        pauses.append(pause(training, alone))
                        rows = read_metrics(run.path)
        finally:
            training.terminate()
    return {
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "network": f"{alone.network.device}, {alone.network.tuning}",
        "peak_memory_gb": max(each.memory_gb for each in pauses),
        "batches": list(by_batch(rows[:batches], run.record()["started"], pauses)),
    }


def by_batch(
    rows: list[dict[str, Any]], started: float, pauses: list[Pause]
) -> Iterator[dict[str, float]]:
    """Each batch runs from the last one's row to its own, so checkpoints and logs are charged."""
    start, steps = started + rows[0]["time_total_s"] - rows[0]["time_this_iter_s"], 0
    for row in rows:
        end = started + row["time_total_s"]
        within = [each for each in pauses if start <= each.start < end]
        if not within:
            sys.exit(f"A batch took under {TRAINING_S} s, too short to compare. Use a larger one.")
        paused = sum(each.end - each.start for each in within)
        training = (row["timesteps_total"] - steps) / (end - start - paused)
        alone = sum(p.alone_steps for p in within) / sum(p.alone_seconds for p in within)
        yield {"training": training, "network_alone": alone, "ratio": training / alone}
        start, steps = end, row["timesteps_total"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    before_importing_ray()
    with tempfile.TemporaryDirectory() as outputs:
        result = measure(options.set, options.batches, Path(outputs))
    print("{cpu}, {threads} threads, {network}".format(**result))
    for batch in result["batches"]:
        print(
            "{training:.0f} steps/s against {network_alone:.0f} alone: {ratio:.3f}".format(**batch)
        )
    ratio, peak = statistics.median(b["ratio"] for b in result["batches"]), result["peak_memory_gb"]
    print(f"median ratio {ratio:.3f} (target: {LEAST_RATIO} or more)")
    print(f"peak memory {peak:.2f} GB, all processes (target: under {MOST_GB})")
    if options.json:
        options.json.write_text(json.dumps(result, indent=1))
    return 0 if ratio >= LEAST_RATIO and peak < MOST_GB else 1


if __name__ == "__main__":
    sys.exit(main())
