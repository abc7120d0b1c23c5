"""Measure an experiment's speed, memory and arithmetic, for `fit` and for a sweep's `--dry-run`."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from torch.utils.flop_counter import FlopCounterMode

from evaluator.documents.errors import Failure
from evaluator.limits.allocation import ResourceAllocation
from evaluator.limits.memory import MemoryMonitor
from evaluator.limits.process import CappedLog, SupervisedProcess
from evaluator.proxy.server_process import PACKAGE_ROOT
from procgen_kit.experiment.experiment import Experiment, Stop
from procgen_kit.experiment.settings import TEST_INTERVALS
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.monitor import Progress
from procgen_kit.runs.spec import RunSpec
from procgen_kit.sampling.episodes import ROLLOUT_ENVS
from procgen_kit.sampling.sampler import EnvState
from procgen_kit.training.loop import train_batch
from procgen_kit.training.run import TrainingRun

_MAX_START_UP_S = 300
_NEVER_REACHED = 10**12  # A step limit. `schedule_by: budget` needs some limit.


@dataclass(frozen=True)
class MeasuredTraining:
    steps_per_second: float
    start_up_seconds: float
    peak_memory: int
    peak_gpu_memory: int | None


@dataclass(frozen=True)
class StepCosts:
    """An experiment's measured FLOPs and times, each per engine step."""

    training_flops: float
    acting_flops: float
    decisions: float
    """Actions chosen by the policy: below 1 if a wrapper repeats actions."""
    acting_seconds: float
    env_seconds: float
    """In the engine and the wrappers."""


def measure_training(
    experiment: Experiment,
    submission: Path,
    allocation: ResourceAllocation,
    seconds: float,
    show: Callable[[str], None],
) -> MeasuredTraining:
    """Run the real `train.py` on `allocation`, until `seconds` after its first update begins."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "experiment.yaml")
        file.write_text(yaml.safe_dump({"fit": _with_uniform_batches(experiment).resolved()}))
        log = CappedLog(Path(scratch, "log"), 1)
        gpu = allocation.monitor_gpu()
        with SupervisedProcess(
            [sys.executable, str(submission / "train.py"), f"-f{file}", f"--local-dir={scratch}"],
            home=PACKAGE_ROOT,
            folder=submission,
            variables=os.environ | allocation.variables(),
            cpus=allocation.cpus,
            log=log,
        ) as training:
            memory = MemoryMonitor(training.descendants, own_shm=False)
            start_up = None
            end = time.monotonic() + _MAX_START_UP_S
            progress = Progress()
            while time.monotonic() < end and training.wait(0.2) is None:
                memory.sample()
                if gpu:
                    gpu.sample()
                for record in Path(scratch).glob("*/*/run.json"):
                    progress = Progress.read(RunFolder(record.parent))
                if progress.steps and start_up is None:
                    start_up = progress.seconds
                if progress.steps_per_second:
                    end = min(end, time.monotonic() + seconds)
                show(f"Timing a short run: {progress.phase} {progress.phase_done:.0%}")
            ended_early = training.wait(0) is not None
    if ended_early or not (progress.steps_per_second and start_up):
        why = "failed" if ended_early else f"had not begun to learn after {_MAX_START_UP_S} s"
        raise Failure("\n  ".join([f"Training {why}. The end of its output:", *log.last_lines()]))
    gpu_peak = gpu.peak if gpu else None
    return MeasuredTraining(progress.steps_per_second, start_up, memory.peak, gpu_peak)


def estimate_speed(experiment: Experiment, registry: PluginRegistry, cpus: int) -> float:
    """Steps per second in the second of two very short batches."""
    envs = min(ROLLOUT_ENVS, experiment.config.num_envs)
    with short_run(experiment, registry, cpus, **_two_steps(envs)) as run:
        train_batch(run)
        return float(train_batch(run)["steps_per_second"])


def count_costs(experiment: Experiment, registry: PluginRegistry, seconds: float) -> StepCosts:
    """Count the FLOPs of one very short batch, then time acting and stepping for `seconds`."""
    with short_run(experiment, registry, **_two_steps(ROLLOUT_ENVS)) as run:
        policy = run.policy
        env = run.envs.env
        env_state = EnvState(env)
        with FlopCounterMode(display=False) as acting_pass:
            policy.act(env_state.inputs)
        with FlopCounterMode(display=False) as batch:
            train_batch(run)
        batch_steps = run.counters.steps

        rng = np.random.default_rng(0)
        passes = acting_s = stepping_s = 0.0
        while acting_s + stepping_s < seconds:
            began = time.perf_counter()
            policy.act(env_state.inputs)
            acted = time.perf_counter()
            env_state.advance(rng.integers(int(env.action_space.n), size=env.num_envs))
            stepping_s += time.perf_counter() - acted
            acting_s += acted - began
            passes += 1
        steps = run.counters.steps - batch_steps
    decisions = passes * env.num_envs / steps
    # Subtract the bootstrap pass, which is a large share of so short a batch.
    batch_flops = max(0, batch.get_total_flops() - acting_pass.get_total_flops())
    return StepCosts(
        training_flops=batch_flops / batch_steps,
        acting_flops=acting_pass.get_total_flops() / env.num_envs * decisions,
        decisions=decisions,
        acting_seconds=acting_s / steps,
        env_seconds=stepping_s / steps,
    )


def _two_steps(envs: int) -> dict[str, Any]:
    return {"num_envs_per_env_runner": envs, "rollout_fragment_length": 2}


def _with_uniform_batches(experiment: Experiment, **changes: Any) -> Experiment:
    """Remove the limits, and do periodic work in every batch, so that each batch is typical."""
    changes |= dict.fromkeys(TEST_INTERVALS) | dict.fromkeys(experiment.config.PERIODS, 1)
    if hasattr(experiment.config, "learning_starts"):  # Otherwise DQN would only be sampling.
        changes["learning_starts"] = 0
    return experiment.with_config(changes, stop=Stop(timesteps_total=_NEVER_REACHED), wandb=None)


@contextmanager
def short_run(
    experiment: Experiment, registry: PluginRegistry, threads: int | None = None, **changes: Any
) -> Iterator[TrainingRun]:
    """Build a run of the experiment in this process, with `changes` to its settings."""
    short = _with_uniform_batches(experiment, **changes, num_env_runners=0, overlap_sampling=False)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):
        spec = RunSpec(short, registry, RunFolder(Path(scratch)), 0, Path(), threads=threads)
        with closing(TrainingRun(spec)) as run:
            yield run
