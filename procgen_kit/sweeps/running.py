"""Run a sweep to its end under Tune, on this machine or a cluster."""

import importlib.util
import math
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluator.documents.errors import InputError
from evaluator.games import library
from procgen_kit.learning.hardware import local_hardware
from procgen_kit.rllib.cluster import ray_session
from procgen_kit.rllib.nodes import live_nodes
from procgen_kit.sweeps.methods import search
from procgen_kit.sweeps.packing import pack
from procgen_kit.sweeps.record import Result, Sweep, Trial, trial_name
from procgen_kit.sweeps.trial import Orders, SweepTrial, plain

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
        orders = Orders(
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
            tune.with_parameters(SweepTrial, orders=orders), beside_tune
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
                sweep.trials[new] = Trial(point=plain(trial.config["point"]))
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
        sweep, name, found = self._sweep, str(trial), Result.model_validate_json(result["result"])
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
