"""Run one phase of an agent, training or rollout, with its env server and under its limits."""

import threading
import time
from collections.abc import Callable

from evaluator.documents.errors import Failure
from evaluator.documents.settings import Settings
from evaluator.games.library import RESUME_VARIABLE
from evaluator.judging.curves import write_curves
from evaluator.judging.folder import PROGRESS
from evaluator.judging.results import Usage
from evaluator.judging.set_up import run_sh
from evaluator.judging.task import GameTask
from evaluator.limits.allocation import ResourceAllocation
from evaluator.limits.capacity import total_memory
from evaluator.limits.host import HostMonitor, HostShortage
from evaluator.limits.memory import GIB, MemoryMonitor
from evaluator.limits.process import Cancelled, CappedLog, SupervisedProcess
from evaluator.proxy.protocol import PhaseReport, Terms
from evaluator.proxy.server_process import ServerError, ServerProcess

_POLL_INTERVAL_S = 0.1
_NEARLY_ALL = 0.85
_MAX_IDLE_SECONDS = 900


class PhaseResult(Settings):
    report: PhaseReport
    usage: Usage
    out_of_memory: str | None
    log_tail: tuple[str, ...]


class Phase:
    def __init__(
        self,
        task: GameTask,
        terms: Terms,
        allocation: ResourceAllocation,
        isolated: bool,
        cancelled: threading.Event,
        interruptions: int = 0,
        on_progress: Callable[[Usage], None] = lambda usage: None,
    ) -> None:
        """`interruptions` is the number of earlier attempts at a training that were cut short."""
        self._task, self._terms, self._cancelled = task, terms, cancelled
        self._interruptions, self._on_progress = interruptions, on_progress
        self._allocation, self._isolated = allocation, isolated
        self._gpu = allocation.monitor_gpu()
        self._host = HostMonitor(*task.writable)
        self._polls = 0
        self._work_done = (0, 0.0)

    def run(self) -> PhaseResult:
        try:
            return self._run()
        except ServerError:
            self._host.check()  # A full disk can stop the env server before any sample sees it.
            raise

    def _run(self) -> PhaseResult:
        task, terms, allocation = self._task, self._terms, self._allocation
        folder = task.work / "submission"
        variables = task.variables(self._isolated) | allocation.variables()
        if self._interruptions:
            variables[RESUME_VARIABLE] = "true"
        with task.server(terms, allocation.cpus, self._interruptions) as server:
            self._start_time = time.monotonic() - server.report.seconds  # Earlier attempts count.
            log = CappedLog(task.folder / f"{terms.phase}.log", task.rules.max_log_mb, append=True)
            with SupervisedProcess(
                run_sh(folder, f"--{terms.phase}"),
                home=task.evaluation.judge,
                folder=folder,
                variables=variables,
                cpus=allocation.cpus,
                log=log,
                sandbox=task.sandbox(gpu=bool(allocation.card)) if self._isolated else (),
            ) as agent:
                self._memory = MemoryMonitor(agent.process.pid, own_shm=self._isolated)
                status = self._enforce_limits(agent, server)
            wall_seconds = time.monotonic() - self._start_time
            report = server.finish()
        usage = self._usage(report, wall_seconds, None if agent.sigterm_sent else status)
        log_tail = tuple(log.last_lines())
        if not agent.started:
            raise Failure(f"the agent could not be started: {' '.join(log_tail)}")
        out_of_memory = self._memory_over_limit()
        self._host.check()
        failed = report.ended_by != "episodes" and bool(terms.episodes or usage.exit_status)
        if failed and not (out_of_memory or report.violation):
            self._host.check_after_failure()
            if usage.exit_status:
                out_of_memory = self._hardware_out_of_memory(log_tail)
        if filled_disk := self._host.agent_filled_disk:
            report = report.model_copy(update={"violation": report.violation or filled_disk})
        return PhaseResult(
            report=report, usage=usage, out_of_memory=out_of_memory, log_tail=log_tail
        )

    def _usage(self, report: PhaseReport, wall_seconds: float, status: int | None = None) -> Usage:
        return Usage(
            steps=report.steps,
            episodes=report.episodes,
            seconds=report.seconds,
            wall_seconds=wall_seconds,
            peak_memory_gib=self._memory.peak / GIB,
            peak_gpu_memory_gib=self._gpu.peak / GIB if self._gpu else None,
            exit_status=status,
        )

    def _enforce_limits(self, agent: SupervisedProcess, server: ServerProcess) -> int | None:
        """Monitor the agent. Return its exit status, or None as soon as it must be killed."""
        terms = self._terms
        ended_at, reported_at = None, 0.0
        wall_cap = terms.seconds * self._task.rules.rollout_wall_factor
        while (status := agent.wait(_POLL_INTERVAL_S)) is None:
            if self._cancelled.is_set():
                raise Cancelled
            server.check()
            report, now = server.report, time.monotonic() - self._start_time
            if not self._task.rules.time_limits:
                self._check_not_hung(report.steps, agent)
            self._host.check()
            self._memory.sample(force=self._host.memory_is_low)
            if self._gpu:
                self._gpu.sample()
            if report.violation or self._memory_over_limit() or self._host.agent_filled_disk:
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
                self._on_progress(self._usage(report, now))
        return status

    def _check_not_hung(self, steps: int, agent: SupervisedProcess) -> None:
        """No clock may decide a result here, so an agent that hangs gets no score at all.

        A long update takes no step either, but it keeps a CPU busy. Time is counted in polls, so
        that a suspended judge does not count it.
        """
        self._polls += 1
        if self._polls % round(_MAX_IDLE_SECONDS / _POLL_INTERVAL_S):
            return
        earlier_steps, earlier_cpu_seconds = self._work_done
        self._work_done = steps, (cpu_seconds := agent.cpu_seconds())
        if (
            steps == earlier_steps
            and abs(cpu_seconds - earlier_cpu_seconds) < _MAX_IDLE_SECONDS / 10
        ):
            log = self._task.folder / f"{self._terms.phase}.log"
            raise Failure(f"the agent was idle for {_MAX_IDLE_SECONDS / 60:g} minutes. See {log}.")

    def _memory_over_limit(self) -> str | None:
        instance = self._allocation.instance
        if (used := self._memory.peak / GIB) > instance.memory_gib:
            return f"{used:.2f} GiB of memory, over the limit of {instance.memory_gib:g} GiB"
        if self._gpu and instance.gpu and (used := self._gpu.peak / GIB) > instance.gpu.memory_gib:
            return f"{used:.2f} GiB on the GPU, over the limit of {instance.gpu.memory_gib:g} GiB"
        return None

    def _hardware_out_of_memory(self, log_tail: tuple[str, ...]) -> str | None:
        """Explain a crash by a host or GPU that filled up before the agent exceeded its limit.

        Raises `HostShortage` unless the agent had been given nearly all that the rules promise.
        """
        used, limit = self._memory.peak / GIB, self._allocation.instance.memory_gib
        if self._host.memory_ran_out or self._memory.peak > _NEARLY_ALL * total_memory():
            if used > _NEARLY_ALL * limit:
                return f"{used:.2f} GiB, nearly all of its {limit:g} GiB, and crashed"
            raise HostShortage(
                f"the host ran out of memory while the agent used {used:.1f} of its {limit:g} GiB. "
                "Free some memory, or judge fewer runs at once."
            )
        if any("CUDA out of memory" in line for line in log_tail):
            if self._allocation.lacks_gpu_memory(_NEARLY_ALL):
                raise HostShortage(
                    "the GPU ran out of memory, but it is shared or smaller than the instance's. "
                    "Give the run a GPU of its own."
                )
            return "all of the GPU's memory, and crashed"
        return None

    def _write_progress(self, report: PhaseReport) -> None:
        progress = {"phase": self._terms.phase, "memory_gib": self._memory.peak / GIB}
        progress |= report.model_dump(include={"steps", "episodes", "seconds"})
        PROGRESS.write(self._task.folder / "progress.json", progress, durable=False)
        if self._terms.phase == "train":
            write_curves(self._task.folder, {"return": report.return_bins.curve(report.steps)})
