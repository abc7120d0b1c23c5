"""Run a sweep under Ray Tune, on this machine or a cluster.

A Tune trial does no training itself. At each stage it submits one Ray task for each of its games
and seeds, and reports their mean score to Tune's scheduler.
"""

import importlib.util
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune
from ray.tune import schedulers
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluator.documents.errors import Failure, InputError
from evaluator.games import library
from procgen_kit.cluster.nodes import Node, live_nodes, remote_without_retries
from procgen_kit.cluster.session import ray_session
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.space import DISCRETE_KINDS, SearchSpace
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.sweeps.gpus import gpu_memory_estimator
from procgen_kit.sweeps.packing import pack_runs
from procgen_kit.sweeps.plan import SearchSample, SweepPlan
from procgen_kit.sweeps.record import RunOutcome, StageResult, Sweep, TrialRecord, trial_name
from procgen_kit.sweeps.stage_task import StageTask, run_in_ray_worker
from procgen_kit.training.watchdog import ProcessDied

REDUCTION = 3  # ASHA and BOHB continue one in this many of the trials at a rung.
FAILED = -1e9  # A failed trial's score. Raising an error would leave PBT's other trials waiting.
_ATTEMPTS = 4
Say = Callable[[str], None]


def search(plan: SweepPlan, points: list[SearchSample]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune's `param_space` and `TuneConfig` arguments. Its first trials are `points`, in order."""
    method = plan.sweep.method
    domains = {key: _domain(each) for key, each in plan.space.items()}
    if method == "bohb":
        from ray.tune.search.bohb import TuneBOHB

        searcher = TuneBOHB(
            points_to_evaluate=[{"point": each} for each in points],
            seed=plan.sweep.search_seed + len(points),  # So that a resumed sweep draws new points.
        )
        scheduler = schedulers.HyperBandForBOHB(max_t=plan.stages, reduction_factor=REDUCTION)
        bohb = {"search_alg": searcher, "scheduler": scheduler, "num_samples": plan.num_trials}
        return {"point": domains}, bohb
    settings = {}
    if method == "asha":
        settings["scheduler"] = schedulers.ASHAScheduler(
            max_t=plan.stages, reduction_factor=REDUCTION
        )
    if method == "pbt":
        # PBT mutates a listed value to its neighbour, and scales a value in a range by 0.8 or 1.2.
        lists = {
            k: list(range(len(v))) for k, (kind, v) in plan.space.items() if kind in DISCRETE_KINDS
        }
        settings["scheduler"] = schedulers.PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=1,
            hyperparam_mutations={"point": domains | lists},
            custom_explore_fn=lambda config: {"point": _clipped(plan, config["point"])},
            synch=True,
            log_config=False,
        )
    return {"point": tune.grid_search(points)}, settings


def _domain(each: SearchSpace) -> Any:
    if each.kind in DISCRETE_KINDS:
        return tune.choice(list(range(len(each.values))))
    low, high = each.values
    if each.kind == "randint":
        return tune.randint(low, high + 1)
    return getattr(tune, each.kind)(float(low), float(high))


def _clipped(plan: SweepPlan, point: SearchSample) -> SearchSample:
    """Clip to each range. PBT's scaling can leave the range, for example with a gamma over 1."""
    ranges = {
        key: values for key, (kind, values) in plan.space.items() if kind not in DISCRETE_KINDS
    }
    return point | {key: min(max(point[key], a), b) for key, (a, b) in ranges.items()}


@dataclass(frozen=True)
class TrialContext:
    plan: SweepPlan
    earlier: dict[str, TrialRecord]
    """The trials stored before this command began. Their results are replayed to the scheduler."""
    place: str
    submission: Path | None
    """None if Ray has uploaded the submission as the workers' working directory."""
    cpus: int
    gpus: float


class SweepTrial(tune.Trainable):
    _stage: int | None = None
    _came_from: str | None = None

    def setup(self, config: dict[str, Any], context: TrialContext) -> None:
        self._context = context

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stage = self._came_from = None
        return True

    def step(self) -> dict[str, Any]:
        plan, name = self._context.plan, self.trial_name
        earlier = self._context.earlier.get(name, TrialRecord(point={}))
        if self._stage is None:  # PBT needs only the last stored stage replayed.
            self._stage = max(0, len(earlier.results) - 1) if plan.sweep.method == "pbt" else 0
        self._stage += 1
        if self._stage <= len(earlier.results):
            result = earlier.results[self._stage - 1]
        else:
            result = self._run(self._came_from or name, self._stage)
        self._came_from = name
        stopped_before = earlier.ended and self._stage >= len(earlier.results)
        failed_for_good = bool(result.failure) and plan.sweep.method != "pbt"
        return {
            "stage": self._stage,
            "score": FAILED if result.score is None else result.score,
            "result": result.model_dump_json(),
            "done": self._stage == plan.stages or stopped_before or failed_for_good,
        }

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        """Save no hyperparameters, so that loading a donor's state cannot undo PBT's mutation."""
        return {"stage": self._stage, "trial": self.trial_name}

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._stage, self._came_from = checkpoint["stage"], checkpoint["trial"]

    def _run(self, came_from: str, stage: int) -> StageResult:
        context = self._context
        point = _as_python(self.config["point"])
        # Workers are reused, each with its fork server.
        remote = remote_without_retries(
            run_in_ray_worker,
            num_cpus=context.cpus,
            num_gpus=context.gpus,
            memory=context.plan.sweep.memory_gib_per_run * 2**30,
            max_calls=0,
            scheduling_strategy="DEFAULT",
        )
        tasks = StageTask.all_of(context.plan, self.trial_name, point, stage, came_from)
        arguments = context.place, context.submission, context.cpus
        outcomes = _run_tasks(tasks, lambda task: remote.remote(task, *arguments))
        return StageResult(point=point, came_from=came_from, runs=outcomes)


def _as_python(point: SearchSample) -> SearchSample:
    """Convert a searcher's NumPy numbers, which JSON cannot store."""
    return {key: np.asarray(value).item() for key, value in point.items()}


def _run_tasks(tasks: list[StageTask], start: Callable[[StageTask], Any]) -> dict[str, RunOutcome]:
    """Return each run's outcome. A task whose process, worker or node died is started again."""
    pending = {start(task): (task, 1) for task in tasks}
    outcomes = {}
    while pending:
        (done,), _ = ray.wait(list(pending))
        task, attempt = pending.pop(done)
        try:
            outcomes[task.run] = ray.get(done) or RunOutcome(failure="it was asked to stop.")
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
            if attempt < _ATTEMPTS and (cause is None or isinstance(cause, ProcessDied)):
                pending[start(task)] = task, attempt + 1
            else:
                died = f"its worker died {_ATTEMPTS} times, most likely for lack of memory."
                outcomes[task.run] = RunOutcome(
                    failure=locate_error(cause, Path()) if cause else died
                )
    return {task.run: outcomes[task.run] for task in tasks}


def run_sweep(
    sweep: Sweep,
    experiments: list[Experiment],
    registry: PluginRegistry,
    cluster: str | Node,
    say: Say,
) -> None:
    """Run the sweep on `cluster`: a Ray address, or this machine as a `Node`."""
    plan = sweep.plan
    # A scheduler needs all results replayed. Without a scheduler, finished trials are skipped.
    names = [n for n, each in sweep.trials.items() if plan.is_adaptive or not each.ended]
    trials = [sweep.trials[name] for name in names]
    by_population = plan.sweep.method == "pbt"
    points = [t.results[-1].point if t.results and by_population else t.point for t in trials]
    if isinstance(cluster, Node):
        address, session = None, ray_session(None, sweep.snapshot, cluster.cpus, cluster.gpus)
    else:
        address, wandb = cluster, bool(experiments[0].wandb)
        session = ray_session(address, sweep.snapshot, 0, 0, wandb, _engine_packages())
    with session as scratch:
        if address and not sweep.storage:
            _check_shared(sweep.path)
        nodes = live_nodes(with_gpu_memory=True)
        packing = pack_runs(plan, nodes, gpu_memory_estimator(experiments, registry, say))
        if plan.sweep.gpus_per_run and not packing.gpus:
            note("sweep.gpus_per_run has no effect, because the runs use no GPU.", say)
        say(str(packing))
        submission = None if address else sweep.snapshot
        place = sweep.storage or str(sweep.path)
        earlier = dict(sweep.trials)
        context = TrialContext(plan, earlier, place, submission, packing.cpus, packing.gpus)
        # Trials run on the head node: they then need no shared folder, and survive a lost worker.
        on_head = {"node:__internal_head__": 0.001, "CPU": 0}
        trainable = tune.with_resources(tune.with_parameters(SweepTrial, context=context), on_head)
        space, settings = search(plan, points)
        concurrent = math.ceil(packing.concurrent_runs / len(plan.pairs))
        tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                max_concurrent_trials=concurrent if plan.is_adaptive else concurrent + 1,
                reuse_actors=True,
                trial_name_creator=_trial_namer(sweep, iter(names)),
                trial_dirname_creator=lambda trial: trial.trial_id,
                **settings,
            ),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=scratch,
                verbose=0,
                callbacks=[_ResultRecorder(sweep, say)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _trial_namer(sweep: Sweep, known: Iterator[str]) -> Callable[[Any], str]:
    """Name Tune's trials: first those in `known`, in order, then any that a searcher adds."""
    given: dict[str, str] = {}

    def name(trial: Any) -> str:
        if trial.trial_id not in given:
            given[trial.trial_id] = new = next(known, None) or trial_name(len(sweep.trials))
            if new not in sweep.trials:
                sweep.trials[new] = TrialRecord(point=_as_python(trial.config["point"]))
                sweep.write()
        return given[trial.trial_id]

    return name


class _ResultRecorder(tune.Callback):
    """Writes each result to `sweep.json` and prints it."""

    def __init__(self, sweep: Sweep, say: Say) -> None:
        self._sweep, self._say = sweep, say

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, but the kit never restores them.

    def __deepcopy__(self, memo: Any) -> "_ResultRecorder":
        return self

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        sweep, name = self._sweep, str(trial)
        found = StageResult.model_validate_json(result["result"])
        if not sweep.add_result(name, result["stage"], found):
            return
        plan = sweep.plan
        stage = f", stage {result['stage']} of {plan.stages}" if plan.is_adaptive else ""
        origin = f", from {found.came_from}" if found.came_from != name else ""
        label = f" ({sweep.label(name)})" if sweep.plan.space else ""
        outcome = f"failed on {found.failure}" if found.failure else f"score {found.score:.3f}"
        self._say(f"{name}{stage}{origin}{label}: {outcome}")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._sweep.update_trial(str(trial), ended=True)


def _engine_packages() -> list[Path]:
    """Return the engine's package folders to send to each node, so all render the same pixels."""
    library.locate()
    specs = map(importlib.util.find_spec, ("procgen", "gym3"))
    return [Path(str(spec.origin)).parent for spec in specs if spec]


def _check_shared(folder: Path) -> None:
    (token := folder / f".seen-{secrets.token_hex(4)}").touch()
    exists = remote_without_retries(lambda path: Path(path).exists(), num_cpus=0)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    try:
        there = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        checks = [exists.options(scheduling_strategy=each).remote(str(token)) for each in there]
        seen = ray.get(checks)
    except ray.exceptions.RayError as error:
        why = str(error).partition("\n")[0]
        raise Failure(f"a node of the cluster cannot run a task ({why}). Try again.") from None
    finally:
        token.unlink()
    hosts = [node["NodeManagerHostname"] for node, ok in zip(nodes, seen, strict=True) if not ok]
    if hosts:
        raise InputError(
            f"{folder}: not seen from {', '.join(hosts)}, so checkpoints would be lost with their "
            "nodes. Put it on a shared path with --out, or add --storage s3://bucket/prefix."
        )
