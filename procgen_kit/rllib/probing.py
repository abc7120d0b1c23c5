"""Measure what an experiment costs: by a short real run, and by counting its arithmetic."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from evaluator.documents.errors import Failure
from evaluator.limits.gpu import GpuWatch
from evaluator.limits.guarded import Guarded
from evaluator.limits.log import CappedLog
from evaluator.limits.memory import MemoryWatch
from evaluator.limits.seat import Seat
from evaluator.proxy.serving import HOME
from procgen_kit.experiment.experiment import check
from procgen_kit.experiment.file import read_experiment, with_overrides
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.training import build_here
from procgen_kit.runs.costs import Counted, Trial
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.progress import Progress
from procgen_kit.runs.starting import Request, new_run
from procgen_kit.sampling.episodes import MOST_ENVS
from procgen_kit.sampling.sampler import Cursor

# Of all the games, this one is the slowest to draw.
SLOWEST_GAME = "config.env_config.env_name=bossfight"
_NO_EXTRAS = [SLOWEST_GAME, "stop={timesteps_total: null}", "config.evaluation_interval=null"]
_LONGEST_WAIT_S = 300


def _without_delays(request: Request, catalogue: Catalogue) -> list[str]:
    """Overrides under which every batch costs what the mean one does."""
    name, document = read_experiment(request.file, request.name)
    settings = check(name, with_overrides(document, request.overrides), catalogue).config
    return [*request.overrides, *_NO_EXTRAS, *(f"config.{key}=1" for key in settings.PERIODS)]


def trial_run(
    request: Request, submission: Path, seat: Seat, seconds: float, show: Callable[[str], None]
) -> Trial:
    """Train with the real command, on the seat, until `seconds` after its first update begins."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, str(submission / "train.py"), f"-f{request.file.resolve()}"]
        command += [
            f"--local-dir={scratch}",
            *(f"--set={o}" for o in _without_delays(request, Catalogue(submission))),
        ]
        command += [f"--experiment-name={request.name}"] if request.name else []
        log, gpu = (
            CappedLog(Path(scratch, "log"), 1),
            GpuWatch(seat.card.uuid) if seat.card else None,
        )
        variables = os.environ | seat.variables()
        with Guarded(
            command, home=HOME, folder=submission, variables=variables, cpus=seat.cpus, log=log
        ) as training:
            memory = MemoryWatch(training.process.pid, own_shm=False)
            start_up, end = None, time.monotonic() + _LONGEST_WAIT_S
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
                show(f"Training for a short while: {progress.phase} {progress.phase_done:.0%}")
            ended_early = training.wait(0) is not None
    if ended_early or not (progress.steps_per_second and start_up):
        why = "failed" if ended_early else f"had not begun to learn after {_LONGEST_WAIT_S} s"
        raise Failure("\n  ".join([f"Training {why}. The end of its output:", *log.last_lines()]))
    return Trial(progress.steps_per_second, start_up, memory.peak, gpu.peak if gpu else None)


def count_costs(request: Request, catalogue: Catalogue, seconds: float) -> Counted:
    """One very short batch, in this process, and then `seconds` of play."""
    shrunk = [f"config.num_envs_per_env_runner={MOST_ENVS}", "config.rollout_fragment_length=2"]
    shrunk += ["config.num_env_runners=0", "config.overlap_sampling=false"]
    overrides = [*_without_delays(request, catalogue), *shrunk, "config.train_batch_size=null"]
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):
        start = new_run(replace(request, overrides=overrides, outputs=Path(scratch)), catalogue)
        algorithm = build_here(
            Job(start.experiment, catalogue.submission, start.run, 0, time.time())
        )
        try:
            return _count(algorithm, seconds)
        finally:
            algorithm.stop()


def _count(algorithm: KitAlgorithm, seconds: float) -> Counted:
    policy, env, tally = algorithm.get_policy(), algorithm.env, algorithm.tally
    cursor, rng = Cursor(env), np.random.default_rng(0)
    with FlopCounterMode(display=False) as one_turn:
        policy.act(cursor.inputs)
    with FlopCounterMode(display=False) as one_batch:
        algorithm.train()
    batch_steps = tally.steps

    turns, acting, stepping = 0, 0.0, 0.0
    while acting + stepping < seconds:
        began = time.perf_counter()
        policy.act(cursor.inputs)
        acted = time.perf_counter()
        cursor.advance(rng.integers(int(env.action_space.n), size=env.num_envs))
        turns, acting = turns + 1, acting + acted - began
        stepping += time.perf_counter() - acted
    played = tally.steps - batch_steps  # Under action repeat, more than one for each decision.
    decisions = turns * env.num_envs / played
    # The sampler's closing look at the value looms large here, and not in a real batch.
    closing = one_turn.get_total_flops()
    return Counted(
        training_flops=max(0, one_batch.get_total_flops() - closing) / batch_steps,
        acting_flops=one_turn.get_total_flops() / env.num_envs * decisions,
        decisions=decisions,
        acting_seconds=acting / played,
        env_seconds=stepping / played,
    )
