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

from evaluator.documents.errors import InputError
from evaluator.games import library
from procgen_kit.cluster.nodes import live_nodes
from procgen_kit.cluster.session import ray_session
from procgen_kit.experiment.space import LISTS, SearchSpace
from procgen_kit.learning.execution.hardware import local_hardware
from procgen_kit.plugins.scan import locate_error
from procgen_kit.sweeps.plan import SearchSample, SweepPlan, pack
from procgen_kit.sweeps.record import RunOutcome, StageResult, Sweep, TrialRecord, trial_name
from procgen_kit.sweeps.stage_task import StageTask, run_stage_task
from procgen_kit.training.watchdog import ProcessDied

REDUCTION = 3  # Of the trials at a rung, one in this many goes on.


def search(plan: SweepPlan, points: list[SearchSample]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune's space, and its settings. The first trials that it makes are of `points`, in order."""
    method, domains = plan.sweep.method, {key: _domain(each) for key, each in plan.space.items()}
    if method == "bohb":
        from ray.tune.search.bohb import TuneBOHB

        searcher = TuneBOHB(
            points_to_evaluate=[{"point": each} for each in points],
            seed=plan.sweep.search_seed + len(points),  # Or a resumed sweep would draw them again.
        )
        scheduler = schedulers.HyperBandForBOHB(max_t=plan.stages, reduction_factor=REDUCTION)
        return {"point": domains}, {
            "search_alg": searcher,
            "scheduler": scheduler,
            "num_samples": plan.count,
        }
    settings = {}
    if method == "asha":
        settings["scheduler"] = schedulers.ASHAScheduler(
            max_t=plan.stages, reduction_factor=REDUCTION
        )
    if method == "pbt":
        # From a list, it steps to a neighbour. In a range, it scales the value by 0.8 or 1.2.
        lists = {k: list(range(len(v))) for k, (kind, v) in plan.space.items() if kind in LISTS}
        settings["scheduler"] = schedulers.PopulationBasedTraining(
            time_attr="training_iteration",
            perturbation_interval=1,
            hyperparam_mutations={"point": domains | lists},
            custom_explore_fn=lambda config: {"point": _within(plan, config["point"])},
            synch=True,
            log_config=False,
        )
    return {"point": tune.grid_search(points)}, settings


def _domain(each: SearchSpace) -> Any:
    if each.kind in LISTS:
        return tune.choice(list(range(len(each.values))))
    least, most = each.values
    return (
        tune.randint(least, most + 1)
        if each.kind == "randint"
        else getattr(tune, each.kind)(float(least), float(most))
    )


def _within(plan: SweepPlan, point: SearchSample) -> SearchSample:
    """Scaling can take a value out of its range, as a gamma past 1."""
    ranges = {key: values for key, (kind, values) in plan.space.items() if kind not in LISTS}
    return point | {key: min(max(point[key], a), b) for key, (a, b) in ranges.items()}


FAILED = -1e9  # A score below any other. An error would leave PBT's other members waiting.


@dataclass(frozen=True)
class TrialContext:
    plan: SweepPlan
    earlier: dict[str, TrialRecord]
    """The record as this command found it. Its results are replayed to the scheduler."""
    place: str
    submission: Path | None
    """None where Ray has sent it, as the workers' folder."""
    cpus: int
    gpus: float


class SweepTrial(tune.Trainable):
    _stage: int | None
    _came_from: str | None

    def setup(self, config: dict[str, Any], context: TrialContext) -> None:
        self._context = context
        self._begin()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._begin()
        return True

    def step(self) -> dict[str, Any]:
        plan, name = self._context.plan, self.trial_name
        earlier = self._context.earlier.get(name, TrialRecord(point={}))
        if self._stage is None:  # A population needs only its last stage replayed.
            self._stage = max(0, len(earlier.results) - 1) * (plan.sweep.method == "pbt")
        self._stage += 1
        if self._stage <= len(earlier.results):
            result = earlier.results[self._stage - 1]
        else:
            result = self._run(self._came_from or name, self._stage)
        self._came_from = name
        stopped_before = earlier.ended and self._stage >= len(earlier.results)
        hopeless = bool(result.failure) and plan.sweep.method != "pbt"
        return {
            "stage": self._stage,
            "score": FAILED if result.score is None else result.score,
            "result": result.model_dump_json(),
            "done": self._stage == plan.stages or stopped_before or hopeless,
        }

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        """Only a pointer. So a member's new values cannot be undone by restoring its donor's."""
        return {"stage": self._stage, "trial": self.trial_name}

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._stage, self._came_from = checkpoint["stage"], checkpoint["trial"]

    def _begin(self) -> None:
        self._stage = self._came_from = None

    def _run(self, came_from: str, stage: int) -> StageResult:
        context = self._context
        point = plain(self.config["point"])
        # Workers are reused, each with its fork server. A lost node's task is retried on another.
        remote = ray.remote(
            num_cpus=context.cpus,
            num_gpus=context.gpus,
            memory=context.plan.sweep.memory_gib_per_run * 2**30,
            max_calls=0,
            max_retries=3,
            retry_exceptions=[ProcessDied],
            scheduling_strategy="DEFAULT",
        )(run_stage_task)
        tasks = StageTask.all_of(context.plan, self.trial_name, point, stage, came_from)
        pending = {
            task.run: remote.remote(task, context.place, context.submission, context.cpus)
            for task in tasks
        }
        return StageResult(
            point=point, came_from=came_from, runs={k: _outcome(v) for k, v in pending.items()}
        )


def plain(point: SearchSample) -> SearchSample:
    """A searcher gives NumPy's numbers, which JSON refuses."""
    return {key: np.asarray(value).item() for key, value in point.items()}


def _outcome(pending: Any) -> RunOutcome:
    try:
        return ray.get(pending) or RunOutcome(failure="it was asked to stop.")
    except ray.exceptions.RayTaskError as error:
        return RunOutcome(failure=locate_error(error.cause, Path()))
    except ray.exceptions.RayError:
        return RunOutcome(
            failure="its process died four times. The usual cause is a lack of memory."
        )


Say = Callable[[str], None]


def run_sweep(sweep: Sweep, address: str | None, say: Say) -> None:
    plan = sweep.plan
    # A scheduler must hear all results again. Without one, a trial that has ended can be left.
    names = [n for n, each in sweep.trials.items() if plan.is_adaptive or not each.ended]
    trials = [sweep.trials[name] for name in names]
    by_population = plan.sweep.method == "pbt"
    points = [t.results[-1].point if t.results and by_population else t.point for t in trials]
    with ray_session(
        address, sweep.snapshot, *local_hardware(), _engine() if address else None
    ) as scratch:
        if address and not sweep.storage:
            _check_shared(sweep.path)
        packing = pack(plan, live_nodes())
        say(str(packing))
        submission = None if address else sweep.snapshot
        context = TrialContext(
            plan,
            dict(sweep.trials),
            sweep.storage or str(sweep.path),
            submission,
            packing.cpus,
            packing.gpus,
        )
        # Trials stay beside Tune, so that it needs no shared folder, and no lost node is theirs.
        beside_tune = {"node:__internal_head__": 0.001, "CPU": 0}
        trainable = tune.with_resources(
            tune.with_parameters(SweepTrial, context=context), beside_tune
        )
        space, settings = search(plan, points)
        tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                max_concurrent_trials=math.ceil(packing.at_once / len(plan.pairs))
                + (not plan.is_adaptive),
                reuse_actors=True,
                trial_name_creator=_namer(sweep, iter(names)),
                trial_dirname_creator=lambda trial: trial.trial_id,
                **settings,
            ),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=scratch,
                verbose=0,
                callbacks=[_Recording(sweep, say)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _namer(sweep: Sweep, known: Iterator[str]) -> Callable[[Any], str]:
    """Tune makes its trials in the order of their points, and then any that a searcher adds."""
    given: dict[str, str] = {}

    def name(trial: Any) -> str:
        if trial.trial_id not in given:
            given[trial.trial_id] = new = next(known, None) or trial_name(len(sweep.trials))
            if new not in sweep.trials:
                sweep.trials[new] = TrialRecord(point=plain(trial.config["point"]))
                sweep.write()
        return given[trial.trial_id]

    return name


class _Recording(tune.Callback):
    """The record's one writer."""

    def __init__(self, sweep: Sweep, say: Say) -> None:
        self._sweep, self._say = sweep, say

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, for a restore that the kit never asks of it.

    def __deepcopy__(self, memo: Any) -> "_Recording":
        return self

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        sweep, name, found = (
            self._sweep,
            str(trial),
            StageResult.model_validate_json(result["result"]),
        )
        if sweep.note(name, result["stage"], found):
            stage = f", stage {result['stage']} of {sweep.plan.stages}" * sweep.plan.is_adaptive
            origin = f", from {found.came_from}" * (found.came_from != name)
            outcome = f"failed on {found.failure}" if found.failure else f"score {found.score:.3f}"
            label = f" ({sweep.label(name)})" * bool(sweep.plan.space)
            self._say(f"{name}{stage}{origin}{label}: {outcome}")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._sweep.change(str(trial), ended=True)


def _engine() -> list[Path]:
    """This machine's own build, so that every node draws the same pixels, and none downloads."""
    library.locate()
    specs = map(importlib.util.find_spec, ("procgen", "gym3"))
    return [Path(str(spec.origin)).parent for spec in specs if spec]


def _check_shared(folder: Path) -> None:
    (token := folder / f".seen-{secrets.token_hex(4)}").touch()
    exists = ray.remote(num_cpus=0)(lambda path: Path(path).exists())
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    try:
        there = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        seen = ray.get(
            [exists.options(scheduling_strategy=each).remote(str(token)) for each in there]
        )
    finally:
        token.unlink()
    if blind := [n["NodeManagerHostname"] for n, sees in zip(nodes, seen, strict=True) if not sees]:
        raise InputError(
            f"{folder}: not seen from {', '.join(blind)}, so checkpoints would be lost with their "
            "nodes. Put it on a shared path with --out, or add --storage s3://bucket/prefix."
        )
