"""The run loop: check the limits, sample and learn, test, log, and save."""

import time
from typing import Any

from evaluator.documents.errors import Failure
from evaluator.games.interface import BudgetSpent
from evaluator.games.library import under_judge
from procgen_kit.plugins.attributes import NotSaved
from procgen_kit.runs.checkpoints import instances_in
from procgen_kit.runs.monitor import INTERRUPTED, Stopped
from procgen_kit.training.level_tests import is_test_due, run_tests
from procgen_kit.training.run import TrainingRun


def train_to_limit(run: TrainingRun) -> None:
    while not train_batch(run)["done"]:
        pass


def train_batch(run: TrainingRun) -> dict[str, Any]:
    """Train on one batch, if the limits allow it. Return its metrics, and whether it is `done`."""
    steps_before, seconds_before = run.counters.steps, run.counters.seconds
    sections: dict[str, Any] = {}
    reason = run.monitor.reason_to_stop(run.batch_steps)
    if not reason:
        run.monitor.begin_batch()
        run.policy.now = _schedule_time(run)
        try:
            sections["learner"] = run.algorithm.learn()
            run.algorithm.check_finite(sections["learner"])
            run.checks.after_batch(sections["learner"])
            if is_test_due(run, steps_before):
                sections["evaluation"] = run_tests(run)
        except Stopped as stopped:  # In mid-batch, by the clock or by the user.
            run.algorithm.check_finite({})
            reason = stopped.reason
        except BudgetSpent:
            reason = "timesteps_total"

    row: dict[str, Any] = {}
    if run.counters.steps > steps_before:
        run.batch_steps = run.counters.steps - steps_before
        seconds = run.counters.seconds - seconds_before
        row = run.recorder.write_row(run.batch_steps, seconds, sections)
    elif not reason:
        raise Failure(
            "a whole batch took no step of the game, so training would never end. Each "
            "wrapper's step() must call its env's step()."
        )

    reason = reason or run.monitor.reason_to_stop(run.batch_steps)
    if reason or run.recorder.checkpoint_due or _finds_unsaved_state(run):
        save_checkpoint(run, is_finished=reason not in (None, INTERRUPTED))
    if reason:
        if reason != INTERRUPTED:
            run.checks.after_training()
        run.monitor.report("stopped", reason=reason)
        run.recorder.close()
    return row | {"done": reason is not None}


def _schedule_time(run: TrainingRun) -> float:
    unit = run.spec.experiment.config.schedule_by
    if unit == "budget":
        return run.monitor.budget_used(run.spec.budget_share)
    return run.counters.steps if unit == "steps" else run.counters.seconds


def _finds_unsaved_state(run: TrainingRun) -> bool:
    """Look after batches 1, 2, 4 and so on, so that such a run stops early."""
    is_due = run.counters.iteration.bit_count() == 1
    return is_due and any(instances_in(run.state.state_dict(budget_used=0), NotSaved))


def save_checkpoint(run: TrainingRun, is_finished: bool) -> None:
    began = time.monotonic()
    state = run.state.state_dict(run.monitor.budget_used(run.spec.budget_share))
    # A finished training under the judge is never resumed, so its replay data would be waste.
    run.recorder.write_checkpoint(state, with_replay=not (is_finished and under_judge()))
    run.monitor.add_save_time(time.monotonic() - began)
    if problem := next(instances_in(state, NotSaved), None):
        raise Failure(problem)
