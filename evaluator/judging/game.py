"""Judge one game and seed: train, roll out, and give the verdict."""

import platform
import shutil
import traceback
from contextlib import suppress
from typing import Any

import numpy as np

from evaluator.judging.folder import remove_folder
from evaluator.judging.phase import Phase, PhaseResult
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.task import GameTask
from evaluator.limits import sandbox
from evaluator.limits.allocation import ResourceAllocation, allocate_resources
from evaluator.rules.rules import Rules

# An agent that keeps its batches whole, or leaves itself time to save, stops just short of a limit.
_NEAR_ENOUGH = 0.99


def judge_game(task: GameTask) -> GameResult:
    """Whatever goes wrong, there is a result: an error in the judge's code is its own fault."""
    try:
        return _judged(task)
    except Exception as error:
        return fault(task, error)
    finally:
        with suppress(OSError):
            for scratch in (task.work, task.address.parent):
                remove_folder(scratch)
            (task.folder / "progress.json").unlink(missing_ok=True)


def fault(task: GameTask, error: BaseException) -> GameResult:
    lines = "".join(traceback.format_exception(error)).splitlines()[-12:]
    return _result(task, {}, verdict=Verdict.EVALUATOR_FAULT, detail=str(error), log_tail=lines)


def _judged(task: GameTask) -> GameResult:
    remove_folder(task.folder)  # What an interrupted attempt left.
    for folder in (task.work / "home", task.work / "tmp", task.outputs, task.address.parent):
        folder.mkdir(parents=True)
    shutil.copytree(task.evaluation.prepared, task.work / "submission", symlinks=True)
    unguarded = sandbox.why_unavailable() if task.isolate else "it was switched off"

    with allocate_resources(task.rules.instance, task.jobs) as allocation:
        training = Phase(task, task.terms(training=True), allocation, not unguarded).run()
        fields: dict[str, Any] = {"training": training.usage}
        phases = [training]
        if not (verdict := _foul(training, "training")):
            rollout = Phase(task, task.terms(training=False), allocation, not unguarded).run()
            phases.append(rollout)
            verdict = _foul(rollout, "rollout") or _verdict(training, rollout, task.rules)
            fields |= {"rollout": rollout.usage, "returns": rollout.account.returns}
            fields["stopped_by"] = _stopped_by(training, task.rules)

    host = {
        "hardware": allocation.hardware(),
        "isolated": not unguarded,
        "engine_sha256": training.account.engine_sha256,
    }
    return _result(task, host, notes=_notes(allocation, unguarded, phases), **fields, **verdict)


def _foul(outcome: PhaseResult, phase: str) -> dict[str, Any] | None:
    if why := outcome.account.violation:
        return {"verdict": Verdict.RULE_BROKEN, "detail": f"in {phase}, {why}"}
    if outcome.out_of_memory:
        return {
            "verdict": Verdict.OUT_OF_MEMORY,
            "detail": f"{phase} used {outcome.out_of_memory}.",
        }
    return None


def _verdict(training: PhaseResult, rollout: PhaseResult, rules: Rules) -> dict[str, Any]:
    account, status = rollout.account, rollout.usage.exit_status
    played = f"{account.episodes:,} of {rules.episodes:,} episodes"
    log_tail: tuple[str, ...] = ()
    if account.ended_by == "episodes" and training.account.steps:
        verdict, detail = Verdict.OK, ""
    elif account.ended_by == "episodes":
        verdict, detail = Verdict.UNTRAINED, "It took no training step."
    elif account.ended_by == "time" or status is None:
        clock = "its time" if account.ended_by else "the wall-clock cap"
        verdict, detail = Verdict.TIMED_OUT, f"rollout had played {played} at the end of {clock}."
    else:
        verdict, detail = Verdict.CRASHED, f"rollout exited with status {status} after {played}."
        log_tail = rollout.log_tail

    # Either may mean that the rollout had no checkpoint, or an old one.
    if training.usage.exit_status is None:
        detail += " Training had not exited by half-way through its grace, and was stopped."
    elif training.usage.exit_status:
        detail += f" Training exited with status {training.usage.exit_status}."
        log_tail = training.log_tail
    return {"verdict": verdict, "detail": detail.strip(), "log_tail": log_tail}


def _stopped_by(training: PhaseResult, rules: Rules) -> str:
    account = training.account
    if account.ended_by == "steps" or account.steps >= _NEAR_ENOUGH * rules.steps:
        return "steps"
    return "time" if account.seconds >= _NEAR_ENOUGH * rules.train_time else "agent"


def _notes(
    allocation: ResourceAllocation, unguarded: str | None, phases: list[PhaseResult]
) -> list[str]:
    notes = list(allocation.shortfalls)
    if unguarded:
        notes.append(
            f"The agent was not isolated, since {unguarded}. It could reach the network, the "
            "server and the results, and its files in /dev/shm were not counted."
        )
    if ignored := sorted({key for phase in phases for key in phase.account.ignored}):
        notes.append(f"The agent asked for its own {', '.join(ignored)}, and got the rules'.")
    return notes


def _result(task: GameTask, host: dict[str, Any], **fields: Any) -> GameResult:
    record = task.record
    provenance = {
        "commit": record.commit,
        **record.plan.model_dump(mode="json"),
        "versions": {
            "evaluator": record.evaluator_version,
            "python": platform.python_version(),
            "numpy": np.__version__,
            "submission": _installed(task),
        },
        **host,
    }
    limits = task.terms(training=False).game.score_range
    return GameResult(
        game=task.game, seed=task.seed, score_range=limits, provenance=provenance, **fields
    )


def _installed(task: GameTask) -> list[str]:
    """The packages in the submission's environment, read without running any of it."""
    found = task.environment.glob("lib/python*/site-packages/*.dist-info")
    return sorted(path.name.removesuffix(".dist-info") for path in found)
