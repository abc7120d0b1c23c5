"""Judge one game and seed: run training, run the rollout, and decide the verdict."""

import platform
import shutil
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from evaluator.documents.errors import Failure
from evaluator.judging.folder import PROGRESS, remove_folder
from evaluator.judging.results import GameResult, Usage, Verdict
from evaluator.judging.set_up import run_sh
from evaluator.judging.task import GameTask
from evaluator.limits import sandbox
from evaluator.limits.allocation import ResourceAllocation, allocate_resources, host_memory
from evaluator.limits.gpu import GpuMemoryMonitor
from evaluator.limits.memory import GIB, MemoryMonitor
from evaluator.limits.process import CappedLog, SupervisedProcess
from evaluator.proxy.protocol import PhaseReport, Terms
from evaluator.proxy.server_process import ServerProcess
from evaluator.rules.rules import Rules

CANCELLED = threading.Event()
"""Set this event to cancel every phase that this process is running, without a result."""

_POLL_INTERVAL_S = 0.1
_HOST_FULL_FRACTION = 0.85


class Cancelled(BaseException):
    pass


@dataclass(frozen=True)
class PhaseResult:
    report: PhaseReport
    usage: Usage
    out_of_memory: str | None
    log_tail: tuple[str, ...]


class Phase:
    def __init__(
        self, task: GameTask, terms: Terms, allocation: ResourceAllocation, isolated: bool
    ) -> None:
        self._task, self._terms = task, terms
        self._allocation, self._isolated = allocation, isolated
        card = allocation.card
        self._gpu = GpuMemoryMonitor(card.uuid) if card and allocation.exclusive_card else None

    def run(self) -> PhaseResult:
        task, terms, allocation = self._task, self._terms, self._allocation
        folder = task.work / "submission"
        with task.server(terms, allocation.cpus) as server:
            self._start_time = time.monotonic()
            log = CappedLog(task.folder / f"{terms.phase}.log", task.rules.max_log_mb)
            with SupervisedProcess(
                run_sh(folder, f"--{terms.phase}"),
                home=task.evaluation.judge,
                folder=folder,
                variables=task.variables(self._isolated) | allocation.variables(),
                cpus=allocation.cpus,
                log=log,
                sandbox=task.sandbox(gpu=bool(allocation.card)) if self._isolated else (),
            ) as agent:
                self._memory = MemoryMonitor(agent.process.pid, own_shm=self._isolated)
                status = self._enforce_limits(agent, server)
            wall_seconds = time.monotonic() - self._start_time
            report = server.finish()
        usage = Usage(
            steps=report.steps,
            episodes=report.episodes,
            seconds=report.seconds,
            wall_seconds=wall_seconds,
            peak_memory_gib=self._memory.peak / GIB,
            peak_gpu_memory_gib=self._gpu.peak / GIB if self._gpu else None,
            exit_status=None if agent.sigterm_sent else status,
        )
        log_tail = tuple(log.last_lines())
        if not agent.started:
            raise Failure(f"the agent could not be started: {' '.join(log_tail)}")
        out_of_memory = self._memory_over_limit()
        if usage.exit_status and report.ended_by != "episodes":
            out_of_memory = out_of_memory or self._hardware_out_of_memory(log_tail)
        return PhaseResult(report, usage, out_of_memory, log_tail)

    def _enforce_limits(self, agent: SupervisedProcess, server: ServerProcess) -> int | None:
        """Monitor the agent. Return its exit status, or None as soon as it must be killed."""
        terms = self._terms
        ended_at, reported_at = None, 0.0
        wall_cap = terms.seconds * self._task.rules.rollout_wall_factor
        while (status := agent.wait(_POLL_INTERVAL_S)) is None:
            if CANCELLED.is_set():
                raise Cancelled
            server.check()
            report, now = server.report, time.monotonic() - self._start_time
            self._memory.sample()
            if self._gpu:
                self._gpu.sample()
            if report.violation or self._memory_over_limit():
                return None
            if terms.episodes and report.ended_by != "episodes":
                if report.ended_by == "time" or now >= wall_cap:
                    return None  # A rollout saves no checkpoint, so it gets no grace time.
            elif report.ended_by or now >= terms.seconds:
                ended_at = now if ended_at is None else ended_at
                if now >= ended_at + terms.grace_seconds:
                    return None
                if now >= ended_at + terms.grace_seconds / 2:
                    agent.send_sigterm()
            if now >= reported_at + 0.5 or not reported_at:
                reported_at = now
                self._write_progress(report)
        return status

    def _memory_over_limit(self) -> str | None:
        instance = self._allocation.instance
        if (used := self._memory.peak / GIB) > instance.memory_gib:
            return f"{used:.2f} GiB of memory, over the limit of {instance.memory_gib:g} GiB"
        if self._gpu and instance.gpu and (used := self._gpu.peak / GIB) > instance.gpu.memory_gib:
            return f"{used:.2f} GiB on the GPU, over the limit of {instance.gpu.memory_gib:g} GiB"
        return None

    def _hardware_out_of_memory(self, log_tail: tuple[str, ...]) -> str | None:
        """Detect a host or GPU that ran out of memory before the agent could exceed the limit."""
        if self._memory.peak > _HOST_FULL_FRACTION * host_memory():
            return f"{self._memory.peak / GIB:.2f} GiB, nearly all the host's memory, and crashed"
        if any("CUDA out of memory" in line for line in log_tail):
            return "all of the GPU's memory, and crashed"
        return None

    def _write_progress(self, report: PhaseReport) -> None:
        progress = {"phase": self._terms.phase, "memory_gib": self._memory.peak / GIB}
        progress |= report.model_dump(include={"steps", "episodes", "seconds"})
        PROGRESS.write(self._task.folder / "progress.json", progress, durable=False)


# Using this fraction of a limit counts as reaching it. An agent that takes only whole batches, or
# reserves time to save a checkpoint, stops just short of the limit.
_LIMIT_FRACTION = 0.99


def judge_game(task: GameTask) -> GameResult:
    """Judge one game and seed. An exception in the judge gives the verdict `EVALUATOR_FAULT`."""
    try:
        return _train_and_roll_out(task)
    except Exception as error:
        return evaluator_fault(task, error)
    finally:
        with suppress(OSError):
            for scratch in (task.work, task.address.parent):
                remove_folder(scratch)
            (task.folder / "progress.json").unlink(missing_ok=True)


def evaluator_fault(task: GameTask, error: BaseException) -> GameResult:
    tail = "".join(traceback.format_exception(error)).splitlines()[-12:]
    return _make_result(task, {}, verdict=Verdict.EVALUATOR_FAULT, detail=str(error), log_tail=tail)


def _train_and_roll_out(task: GameTask) -> GameResult:
    remove_folder(task.folder)  # Remove the leftovers of an interrupted attempt.
    for folder in (task.work / "home", task.work / "tmp", task.outputs, task.address.parent):
        folder.mkdir(parents=True)
    shutil.copytree(task.evaluation.prepared, task.work / "submission", symlinks=True)
    no_sandbox_reason = sandbox.why_unavailable() if task.isolate else "isolation was turned off"
    isolated = not no_sandbox_reason

    with allocate_resources(task.rules.instance, task.jobs) as allocation:
        training = Phase(task, task.terms(training=True), allocation, isolated).run()
        fields: dict[str, Any] = {"training": training.usage}
        phases = [training]
        if not (verdict := _violation(training, "training")):
            rollout = Phase(task, task.terms(training=False), allocation, isolated).run()
            phases.append(rollout)
            verdict = _violation(rollout, "rollout") or _verdict(training, rollout, task.rules)
            fields |= {"rollout": rollout.usage, "returns": rollout.report.returns}
            fields["stopped_by"] = _stopped_by(training, task.rules)

    engine = training.report.engine_sha256
    host = {"hardware": allocation.hardware(), "isolated": isolated, "engine_sha256": engine}
    notes = _notes(allocation, no_sandbox_reason, phases)
    return _make_result(task, host, notes=notes, **fields, **verdict)


def _violation(result: PhaseResult, phase: str) -> dict[str, Any] | None:
    if why := result.report.violation:
        return {"verdict": Verdict.RULE_BROKEN, "detail": f"in {phase}, {why}"}
    if result.out_of_memory:
        return {"verdict": Verdict.OUT_OF_MEMORY, "detail": f"{phase} used {result.out_of_memory}."}
    return None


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


def _notes(
    allocation: ResourceAllocation, no_sandbox_reason: str | None, phases: list[PhaseResult]
) -> list[str]:
    notes = list(allocation.shortfalls)
    if no_sandbox_reason:
        notes.append(
            f"The agent was not isolated, because {no_sandbox_reason}. It could reach the network, "
            "the env server and the results, and its files in /dev/shm were not counted as memory."
        )
    if ignored := sorted({key for phase in phases for key in phase.report.ignored}):
        notes.append(f"The agent asked for its own {', '.join(ignored)}, which the rules override.")
    return notes


def _make_result(task: GameTask, host: dict[str, Any], **fields: Any) -> GameResult:
    record = task.record
    provenance = {
        "commit": record.commit,
        **record.plan.model_dump(mode="json"),
        "versions": {
            "evaluator": record.evaluator_version,
            "python": platform.python_version(),
            "numpy": np.__version__,
            "submission": _installed_packages(task),
        },
        **host,
    }
    fields["score_range"] = task.terms(training=False).game.score_range
    return GameResult(game=task.game, seed=task.seed, provenance=provenance, **fields)


def _installed_packages(task: GameTask) -> list[str]:
    """List the packages in the submission's environment, without running any of its code."""
    found = task.environment.glob("lib/python*/site-packages/*.dist-info")
    return sorted(path.name.removesuffix(".dist-info") for path in found)
