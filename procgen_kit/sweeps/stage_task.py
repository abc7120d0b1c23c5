"""Train one run for one stage of a sweep. A task can be restarted, and repeats no saved work."""

import multiprocessing.util
import os
import shutil
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from pydantic import Field

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.documents.settings import Settings, fold_case
from evaluator.documents.storage import Format
from procgen_kit.cluster.nodes import hide_unreserved_gpus
from procgen_kit.experiment.changes import with_stored_initialisation
from procgen_kit.experiment.experiment import Stop, check_experiment
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.runs.checkpoints import Checkpoint, select_checkpoints
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import INTERRUPTED, Progress
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.runs.spec import RunSpec
from procgen_kit.streams import redirect
from procgen_kit.sweeps.plan import SearchSample, SweepPlan
from procgen_kit.sweeps.record import RunOutcome
from procgen_kit.sweeps.storage import Storage, storage_at
from procgen_kit.training.watchdog import ProcessDied, supervise

OUTCOME = Format("procgen-kit outcome", 1)
_LOCK_WAIT_S = 120  # A worker can still hold the lock after Ray has reported its node as lost.


class StageTask(Settings):
    """One stage of one run. Stored as `leg` in `outcome.json`, and in `legs` in `orders.json`."""

    name: str
    trial: str
    run: str
    stage: int
    experiment: dict[str, Any]
    episodes: int
    """How many episodes to roll out at the end of the stage."""
    came_from: str | None
    """Under PBT only: the donor trial, whose checkpoint the stage starts from."""
    budget_share: float = Field(default=1.0, exclude_if=lambda share: share == 1)
    """Under `schedule_by: budget` only: the stage's limits as a fraction of the whole run's."""

    @classmethod
    def all_of(
        cls, plan: SweepPlan, trial: str, point: SearchSample, stage: int, came_from: str
    ) -> list["StageTask"]:
        """A trial's tasks for one stage: one for each game and seed."""
        last = stage == plan.stages
        shared: Any = {"name": plan.name, "trial": trial, "stage": stage}
        shared["episodes"] = plan.sweep.episodes if last else 0
        shared["came_from"] = came_from if plan.sweep.method == "pbt" else None
        tasks = []
        for game, seed in plan.pairs:
            document = plan.one_run(point, game, seed)
            by_budget = fold_case(document.section("config", "schedule_by").data) == "budget"
            shared["budget_share"] = stage / plan.stages if by_budget else 1.0
            if not last:
                stop = document.section("stop").read_as(Stop)
                if stop.time_total_s:
                    seconds = stop.time_total_s * stage / plan.stages
                    document = document.replacing(["stop", "time_total_s"], seconds)
                steps = (stop.timesteps_total or 0) * stage // plan.stages
                document = document.replacing(["stop", "timesteps_total"], steps)
            tasks.append(cls(run=f"{game}-{seed}", experiment=document.data, **shared))
        return tasks

    @property
    def key(self) -> str:
        return f"runs/{self.trial}/{self.run}"

    def stage_key(self, trial: str, stage: int) -> str:
        """Where PBT keeps a copy of `trial`'s run as it was at the end of `stage`."""
        return f"stages/{trial}/{stage}/{self.run}"


def run_stage_task(
    task: StageTask,
    place: str,
    submission: Path | None,
    cpus: int,
    while_locked: Callable[[RunFolder], AbstractContextManager[Any]] = nullcontext,
    start_method: str = "forkserver",
) -> RunOutcome | None:
    """Train one stage. Return None if interrupted. Raise `ProcessDied` for the caller to retry.

    The run trains in a fresh process, by default forked from one that has imported the libraries.
    """
    multiprocessing.set_forkserver_preload(["procgen_kit.training.preload"])
    with mock.patch.object(tempfile, "tempdir", os.environ.get("RAY_TMPDIR", "/tmp")):
        multiprocessing.util.get_temp_dir()  # TMPDIR may be too long for a fork server's socket.
    os.chdir(submission := submission or Path.cwd())
    storage = storage_at(place)
    with ExitStack() as stack:
        folder = stack.enter_context(storage.working_in(task.key))
        run = RunFolder(folder)
        _wait_for_lock(run, stack)
        stack.enter_context(while_locked(run))
        if task.came_from:
            _copy_donor(task, run, storage)
        if not (outcome := stored_outcome(task, folder)) or outcome.failure:
            try:
                outcome = supervise(partial(_run_stage, task, run, submission, cpus), start_method)
            except ProcessDied:
                raise
            except Failure as failure:
                outcome = RunOutcome(failure=str(failure))
            if outcome:
                content = {"leg": task.model_dump(mode="json"), **outcome.model_dump()}
                OUTCOME.write(folder / "outcome.json", content)
        if task.came_from and outcome and not outcome.failure:
            storage.store(folder, task.stage_key(task.trial, task.stage))
            storage.remove(task.stage_key(task.trial, task.stage - 2))
    return outcome


def run_in_ray_worker(
    task: StageTask, place: str, submission: Path | None, cpus: int
) -> RunOutcome | None:
    hide_unreserved_gpus()
    return run_stage_task(task, place, submission, cpus)


def stored_outcome(task: StageTask, folder: Path) -> RunOutcome | None:
    if not (path := folder / "outcome.json").exists():
        return None
    stored = OUTCOME.read(path)
    return RunOutcome(**stored) if stored.pop("leg") == task.model_dump(mode="json") else None


def _wait_for_lock(run: RunFolder, stack: ExitStack) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_S
    while time.monotonic() < deadline:
        with suppress(InputError):
            return stack.enter_context(run.locked())
        time.sleep(0.5)
    return stack.enter_context(run.locked())


def _copy_donor(task: StageTask, run: RunFolder, storage: Storage) -> None:
    """PBT's exploit step: replace this run's folder with a copy of the donor's, once per task."""
    marker = run.path / "leg.txt"
    if marker.exists() and marker.read_text() == task.model_dump_json():
        return
    wandb_id = (run.path / "wandb-id").read_text() if (run.path / "wandb-id").exists() else None
    for path in (each for each in run.path.iterdir() if each.name != ".lock"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if task.stage > 1:
        storage.fetch(task.stage_key(str(task.came_from), task.stage - 1), run.path)
    if wandb_id:
        (run.path / "wandb-id").write_text(wandb_id)
    marker.write_text(task.model_dump_json())


def _run_stage(task: StageTask, run: RunFolder, submission: Path, cpus: int) -> RunOutcome | None:
    """Train the stage and score it. This runs in the watchdog's child process."""
    redirect(run.output_log, run.errors_log)
    try:
        spec = _make_spec(task, run, PluginRegistry(submission), cpus)
        from procgen_kit.training.launch import train

        spec.record()
        train(spec)
        if (progress := Progress.read(run)).reason == INTERRUPTED:
            return None
        score = _roll_out(spec, task.episodes) if task.episodes else _latest_score(spec)
        return RunOutcome(steps=progress.steps, score=score)
    except Exception as error:
        traceback.print_exc()
        return RunOutcome(failure=locate_error(error, submission))


def _make_spec(task: StageTask, run: RunFolder, registry: PluginRegistry, cpus: int) -> RunSpec:
    started = time.time()
    file = run.path / "experiment.yaml"
    file.write_text(yaml.safe_dump({task.name: task.experiment}, sort_keys=False))
    document = Document(task.experiment, str(file))
    document = document.replacing(["config", "num_cpus_for_main_process"], cpus)
    experiment = check_experiment(task.name, document, registry, stored=True)
    last = Checkpoint.open(run.checkpoints()[-1]) if run.checkpoints() else None
    if last:
        experiment = with_stored_initialisation(experiment, last.experiment)
    seed = experiment.config.seed or 0
    spec = RunSpec(experiment, registry, run, seed, file, checkpoint=last, started=started)
    return replace(spec, budget_share=task.budget_share)


def _latest_score(spec: RunSpec) -> float:
    """Return the latest test score, else the latest training score, else a rollout's."""
    rows, config = read_metrics(spec.run.path), spec.experiment.config
    if tests := [row["evaluation"] for row in rows if "evaluation" in row]:
        return float(tests[-1]["score"])
    if rows and rows[-1].get("balanced_reward_mean") is not None and not config.level_sampler:
        return float(rows[-1]["score"])
    from procgen_kit.training.rollout import RolloutOptions, run_rollouts

    # Too few episodes have ended, or a sampler chose their levels. Play uniformly drawn training
    # levels instead, at temperature 1.
    options = RolloutOptions(config.evaluation_duration, spec.seed)
    latest = Checkpoint.open(spec.run.checkpoints()[-1])
    return _mean_score(run_rollouts([latest], _training_levels(spec), spec.registry, options))


def _roll_out(spec: RunSpec, episodes: int) -> float:
    """Store a rollout on all levels, and one on any smaller training set. Score the first."""
    from procgen_kit.training.rollout import RolloutOptions, run_rollouts

    settings, config = spec.experiment.rollout, spec.experiment.config
    window = config.metrics_num_episodes_for_smoothing
    paths = select_checkpoints(spec.run.checkpoints()[-1], window, settings)
    options = RolloutOptions(
        episodes, spec.seed, settings.temperature, repeat_penalty=settings.repeat_penalty
    )
    (folder := spec.run.path / "rollouts").mkdir(exist_ok=True)

    def play(overrides: list[str], suffix: str) -> Iterator[Rollout]:
        checkpoints = list(map(Checkpoint.open, paths))
        for rollout in run_rollouts(checkpoints, overrides, spec.registry, options):
            game = f"-{rollout.game.env_name}" if len(config.env_config.games) > 1 else ""
            rollout.write(folder / f"sweep-{rollout.trained_steps}{game}{suffix}.json")
            yield rollout

    score = _mean_score(play([], ""))
    if config.env_config.num_levels:
        list(play(_training_levels(spec), "-training-levels"))
    return score


def _training_levels(spec: RunSpec) -> list[str]:
    config = spec.experiment.config.env_config
    keys = ("num_levels", "start_level", "use_sequential_levels")
    return [f"config.env_config.{key}={getattr(config, key)}" for key in keys]


def _mean_score(rollouts: Iterable[Rollout]) -> float:
    return statistics.fmean(rollout.score.mean for rollout in rollouts)
