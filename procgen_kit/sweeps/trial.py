"""A trial, as Tune sees it. It only hands out legs, as Ray tasks that go where there is room."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune

from procgen_kit.sweeps.leg import Leg, run_leg
from procgen_kit.sweeps.plan import Plan, Point
from procgen_kit.sweeps.record import Outcome, Result, Trial

FAILED = -1e9  # A score below any other. An error would leave PBT's other members waiting.


@dataclass(frozen=True)
class Orders:
    plan: Plan
    earlier: dict[str, Trial]
    """The record as this command found it. Its results are replayed to the scheduler."""
    place: str
    submission: Path | None
    """None where Ray has sent it, as the workers' folder."""
    cpus: int
    gpus: float


class SweepTrial(tune.Trainable):
    _stage: int | None
    _came_from: str | None

    def setup(self, config: dict[str, Any], orders: Orders) -> None:
        self._orders = orders
        self._begin()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._begin()
        return True

    def step(self) -> dict[str, Any]:
        plan, name = self._orders.plan, self.trial_name
        earlier = self._orders.earlier.get(name, Trial(point={}))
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

    def _run(self, came_from: str, stage: int) -> Result:
        orders = self._orders
        point = plain(self.config["point"])
        # A worker is not reused, so it holds no state. A lost node's leg is retried on another.
        remote = ray.remote(
            num_cpus=orders.cpus,
            num_gpus=orders.gpus,
            memory=orders.plan.sweep.memory_gib_per_run * 2**30,
            max_calls=1,
            max_retries=3,
            scheduling_strategy="DEFAULT",
        )(run_leg)
        legs = Leg.all_of(orders.plan, self.trial_name, point, stage, came_from)
        pending = {
            leg.run: remote.remote(leg, orders.place, orders.submission, orders.cpus)
            for leg in legs
        }
        return Result(
            point=point, came_from=came_from, runs={k: _outcome(v) for k, v in pending.items()}
        )


def plain(point: Point) -> Point:
    """A searcher gives NumPy's numbers, which JSON refuses."""
    return {key: np.asarray(value).item() for key, value in point.items()}


def _outcome(pending: Any) -> Outcome:
    try:
        return ray.get(pending) or Outcome(failure="it was asked to stop.")
    except ray.exceptions.RayTaskError as error:
        return Outcome(failure=f"{type(error.cause).__name__}: {error.cause}")
    except ray.exceptions.RayError:
        return Outcome(failure="its process died four times. The usual cause is a lack of memory.")
