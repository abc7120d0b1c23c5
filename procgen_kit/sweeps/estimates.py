"""How long a sweep's runs may take. These are projections, from two short batches."""

import statistics
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from procgen_kit.experiment.experiment import Experiment, Stop
from procgen_kit.rllib.job import Job
from procgen_kit.runs.folder import RunFolder

MOST_TIMED = 6


def hours(experiment: Experiment, speed: float) -> float:
    stop = experiment.stop
    by_batches = stop.training_iteration and stop.training_iteration * experiment.config.batch_size
    limits = [steps / speed for steps in (stop.timesteps_total, by_batches) if steps]
    return min([*limits, stop.time_total_s or float("inf")]) / 3600


def speeds(trials: list[Experiment], submission: Path, cpus: int) -> list[float]:
    """Steps a second of each, on this machine. Those past the first few get the mean."""
    timed = [_speed(each, submission, cpus) for each in trials[:MOST_TIMED]]
    return timed + [statistics.fmean(timed)] * (len(trials) - len(timed))


def _speed(experiment: Experiment, submission: Path, cpus: int) -> float:
    from procgen_kit.rllib.training import build_here

    s = experiment.config
    short = {"num_envs_per_env_runner": min(64, s.num_envs), "rollout_fragment_length": 2}
    short |= {
        "num_env_runners": 0,
        "num_cpus_for_main_process": cpus,
        **dict.fromkeys(s.PERIODS, 1),
    }
    brief = replace(
        experiment, config=s.model_copy(update=short), checkpoint_freq=0, wandb=None, stop=Stop()
    )
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):
        algorithm = build_here(Job(brief, submission, RunFolder(Path(scratch)), 0, time.time()))
        try:
            algorithm.train()
            return float(algorithm.train()["steps_per_second"])
        finally:
            algorithm.stop()
