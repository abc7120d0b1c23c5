"""Judge one game and seed: run training, run the rollout, and decide the verdict."""

import threading
import traceback
from typing import Any

from evaluator.documents.errors import Failure
from evaluator.games.interface import RuleBroken
from evaluator.judging.attempts import Attempts
from evaluator.judging.curves import LearnerMetrics, write_curves
from evaluator.judging.phase import Phase, PhaseResult
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.set_up import library_versions
from evaluator.judging.task import GameTask
from evaluator.limits import sandbox
from evaluator.limits.allocation import ResourceAllocation, allocate_resources
from evaluator.limits.host import describe_shortage
from evaluator.rules.rules import Rules

# Using this fraction of a limit counts as reaching it. An agent that takes only whole batches, or
# reserves time to save a checkpoint, stops just short of the limit.
_LIMIT_FRACTION = 0.99


def judge_game(task: GameTask, cancelled: threading.Event) -> GameResult:
    """Judge one game and seed. An exception in the judge gives the verdict `EVALUATOR_FAULT`.

    Raises `Cancelled` once `cancelled` is set.
    """
    try:
        with task.evaluation.lock_run(task.game, task.seed, cancelled):
            return _train_and_roll_out(task, cancelled)
    except Exception as error:
        return evaluator_fault(task, error)


def evaluator_fault(task: GameTask, error: BaseException) -> GameResult:
    if shortage := describe_shortage(error):
        return _make_result(task, {}, verdict=Verdict.EVALUATOR_FAULT, detail=shortage)
    tail = "".join(traceback.format_exception(error)).splitlines()[-12:]
    return _make_result(task, {}, verdict=Verdict.EVALUATOR_FAULT, detail=str(error), log_tail=tail)


def _train_and_roll_out(task: GameTask, cancelled: threading.Event) -> GameResult:
    no_sandbox_reason = sandbox.why_unavailable() if task.isolate else "isolation was turned off"
    if no_sandbox_reason and task.require_isolation:
        raise Failure(f"the agent cannot be isolated, since {no_sandbox_reason}.")
    isolated = not no_sandbox_reason
    attempts = Attempts.prepare(task)

    wait = None if task.rules.share_host else cancelled
    with allocate_resources(task.rules.instance, task.jobs, wait, task.cpus) as allocation:
        attempts.record_host(isolated, _host_notes(allocation, task.rules, no_sandbox_reason))
        if not (training := attempts.training):
            earlier = attempts.begin_training(allocation.hardware())
            terms, on_progress = task.terms(training=True), attempts.record_peaks
            phase = Phase(task, terms, allocation, isolated, cancelled, earlier, on_progress)
            training = attempts.finish_training(phase.run())
        learner = LearnerMetrics(task.outputs)
        returns = training.report.return_bins.curve(training.report.steps)
        write_curves(task.folder, {"return": returns, **learner.curves()})
        fields: dict[str, Any] = {"training": training.usage}
        phases = [training]
        if not (verdict := _violation(training, "training") or _begin_rollout(attempts)):
            rollout = Phase(task, task.terms(training=False), allocation, isolated, cancelled).run()
            phases.append(rollout)
            verdict = _violation(rollout, "rollout") or _verdict(training, rollout, task.rules)
            warnings = [verdict["detail"], *rollout.report.mistakes, learner.divergence()]
            verdict["detail"] = " ".join(filter(None, warnings))
            fields |= {"rollout": rollout.usage, "returns": rollout.report.returns}
            fields["stopped_by"] = _stopped_by(training, task.rules)

    host = {
        "hardware": attempts.hardware,
        "isolated": attempts.isolated,
        "engine_sha256": training.report.engine_sha256,
    }
    notes = attempts.notes
    if training.usage.steps and training.usage.peak_gpu_memory_gib == 0:
        notes.append(
            "The agent used none of the GPU's memory, so it trained on the CPU. If its framework "
            "cannot use this host's GPU, train.log may say why."
        )
    if ignored := sorted({key for each in phases for key in each.report.ignored}):
        notes.append(f"The agent asked for its own {', '.join(ignored)}, which the rules override.")
    return _make_result(task, host, notes=notes, **fields, **verdict)


def _begin_rollout(attempts: Attempts) -> dict[str, Any] | None:
    try:
        attempts.begin_rollout()
    except RuleBroken as broken:
        return {"verdict": Verdict.RULE_BROKEN, "detail": str(broken)}
    return None


def _violation(result: PhaseResult, phase: str) -> dict[str, Any] | None:
    if why := result.report.violation:
        verdict, detail = Verdict.RULE_BROKEN, f"in {phase}, {why}"
    elif result.out_of_memory:
        verdict, detail = Verdict.OUT_OF_MEMORY, f"{phase} used {result.out_of_memory}."
    else:
        return None
    return {"verdict": verdict, "detail": detail, "log_tail": result.log_tail}


def _verdict(training: PhaseResult, rollout: PhaseResult, rules: Rules) -> dict[str, Any]:
    report, status = rollout.report, rollout.usage.exit_status
    played = f"{report.episodes:,} of {rules.episodes:,} episodes"
    log_tail: tuple[str, ...] = ()
    if report.ended_by == "episodes" and training.report.steps:
        verdict, detail = Verdict.OK, ""
    elif report.ended_by == "episodes":
        verdict, detail = Verdict.UNTRAINED, "The agent took no training steps."
    elif report.ended_by == "time" or status is None:
        clock = "time" if report.ended_by else "wall-clock"
        verdict, detail = Verdict.TIMED_OUT, f"rollout had played {played} at its {clock} limit."
        log_tail = rollout.log_tail
    else:
        verdict, detail = Verdict.CRASHED, f"rollout exited with status {status} after {played}."
        log_tail = rollout.log_tail

    # If training was killed or crashed, the rollout may have had an old checkpoint or none.
    if training.usage.exit_status is None:
        detail += " Training was still running half-way through the grace time, and was stopped."
    elif training.usage.exit_status:
        detail += f" Training exited with status {training.usage.exit_status}."
        log_tail = training.log_tail
    return {"verdict": verdict, "detail": detail.strip(), "log_tail": log_tail}


def _stopped_by(training: PhaseResult, rules: Rules) -> str:
    report = training.report
    if report.ended_by == "steps" or report.steps >= _LIMIT_FRACTION * rules.steps:
        return "steps"
    return "time" if report.seconds >= _LIMIT_FRACTION * rules.train_time else "agent"


def _host_notes(
    allocation: ResourceAllocation, rules: Rules, no_sandbox_reason: str | None
) -> list[str]:
    notes = list(allocation.shortfalls) if rules.time_limits else []
    if no_sandbox_reason:
        notes.append(
            f"The agent was not isolated, because {no_sandbox_reason}. It could reach the network, "
            "the env server and the results, and its files in /dev/shm were not counted as memory."
        )
    return notes


def _make_result(task: GameTask, host: dict[str, Any], **fields: Any) -> GameResult:
    record = task.record
    provenance = {
        "commit": record.commit,
        **record.plan.model_dump(mode="json"),
        "versions": {"evaluator": record.evaluator_version, **library_versions(task.environment)},
        **host,
    }
    fields["score_range"] = task.terms(training=False).game.score_range
    return GameResult(game=task.game, seed=task.seed, provenance=provenance, **fields)
