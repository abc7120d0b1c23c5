"""One phase of one game: a server, an agent, and a watch on every limit."""

import threading
import time
from dataclasses import dataclass

from evaluator.documents.errors import Failure
from evaluator.judging.folder import PROGRESS
from evaluator.judging.results import Usage
from evaluator.judging.set_up import run_sh
from evaluator.judging.task import GameTask
from evaluator.limits.allocation import ResourceAllocation, host_memory
from evaluator.limits.gpu import GpuMemoryMonitor
from evaluator.limits.memory import GIB, MemoryMonitor
from evaluator.limits.process import CappedLog, SupervisedProcess
from evaluator.proxy.server_process import ServerProcess
from evaluator.proxy.terms import Account, Terms

CANCELLED = threading.Event()
"""Set to end every phase that this process is running, with no result."""

_TICK_S = 0.1
_NEARLY_ALL = 0.85


class Cancelled(BaseException):
    pass


@dataclass(frozen=True)
class PhaseResult:
    account: Account
    usage: Usage
    out_of_memory: str | None
    log_tail: tuple[str, ...]


class Phase:
    def __init__(
        self, task: GameTask, terms: Terms, allocation: ResourceAllocation, isolated: bool
    ) -> None:
        self._task, self._terms, self._allocation, self._isolated = (
            task,
            terms,
            allocation,
            isolated,
        )
        self._gpu = (
            GpuMemoryMonitor(allocation.card.uuid)
            if allocation.card and allocation.own_card
            else None
        )

    def run(self) -> PhaseResult:
        task, terms, allocation = self._task, self._terms, self._allocation
        home, folder = task.evaluation.judge, task.work / "submission"
        with task.server(terms, allocation.cpus) as server:
            self._began = time.monotonic()
            log = CappedLog(task.folder / f"{terms.phase}.log", task.rules.max_log_mb)
            with SupervisedProcess(
                run_sh(folder, f"--{terms.phase}"),
                home=home,
                folder=folder,
                variables=task.variables(self._isolated) | allocation.variables(),
                cpus=allocation.cpus,
                log=log,
                sandbox=task.sandbox(gpu=bool(allocation.card)) if self._isolated else (),
            ) as agent:
                self._memory = MemoryMonitor(agent.process.pid, own_shm=self._isolated)
                status = self._watch(agent, server)
            wall_seconds, account = time.monotonic() - self._began, server.finish()
        usage = Usage(
            steps=account.steps,
            episodes=account.episodes,
            seconds=account.seconds,
            wall_seconds=wall_seconds,
            peak_memory_gib=self._memory.peak / GIB,
            peak_gpu_memory_gib=self._gpu.peak / GIB if self._gpu else None,
            exit_status=None if agent.warned else status,
        )
        log_tail = tuple(log.last_lines())
        if not agent.started:
            raise Failure(f"the agent could not be started: {' '.join(log_tail)}")
        out_of_memory = self._over_memory()
        if usage.exit_status and account.ended_by != "episodes":
            out_of_memory = out_of_memory or self._hardware_ran_out(log_tail)
        return PhaseResult(account, usage, out_of_memory, log_tail)

    def _watch(self, agent: SupervisedProcess, server: ServerProcess) -> int | None:
        """The agent's exit status, or None when it is time to kill it."""
        terms, ended_at, shown_at = self._terms, None, 0.0
        wall_cap = terms.seconds * self._task.rules.rollout_wall_factor
        while (status := agent.wait(_TICK_S)) is None:
            if CANCELLED.is_set():
                raise Cancelled
            server.check()
            account, now = server.account, time.monotonic() - self._began
            self._memory.sample()
            if self._gpu:
                self._gpu.sample()
            if account.violation or self._over_memory():
                return None
            if terms.episodes and account.ended_by != "episodes":
                if account.ended_by == "time" or now >= wall_cap:
                    return None  # A rollout has nothing to save.
            elif account.ended_by or now >= terms.seconds:
                ended_at = now if ended_at is None else ended_at
                if now >= ended_at + terms.grace_seconds:
                    return None
                if now >= ended_at + terms.grace_seconds / 2:
                    agent.warn()
            if now >= shown_at + 0.5 or not shown_at:
                shown_at = now
                self._show(account)
        return status

    def _over_memory(self) -> str | None:
        instance = self._allocation.instance
        if self._memory.peak > instance.memory_gib * GIB:
            return (
                f"{self._memory.peak / GIB:.2f} GiB of memory, of {instance.memory_gib:g} allowed"
            )
        if self._gpu and instance.gpu and self._gpu.peak > instance.gpu.memory_gib * GIB:
            return (
                f"{self._gpu.peak / GIB:.2f} GiB on the GPU, of {instance.gpu.memory_gib:g} allowed"
            )
        return None

    def _hardware_ran_out(self, log_tail: tuple[str, ...]) -> str | None:
        """On a host no larger than the instance, memory runs out before the limit is passed."""
        if self._memory.peak > _NEARLY_ALL * host_memory():
            return f"{self._memory.peak / GIB:.2f} GiB, nearly all of this host's, and then died"
        if any("CUDA out of memory" in line for line in log_tail):
            return "all of the GPU's memory, and then died"
        return None

    def _show(self, account: Account) -> None:
        progress = {"phase": self._terms.phase, "memory_gib": self._memory.peak / GIB}
        progress |= account.model_dump(include={"steps", "episodes", "seconds"})
        PROGRESS.write(self._task.folder / "progress.json", progress, durable=False)
