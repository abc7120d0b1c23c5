"""One phase of one game: a server, an agent, and a watch on every limit."""

import threading
import time
from dataclasses import dataclass

from evaluator.documents.errors import Failure
from evaluator.judging.folder import PROGRESS
from evaluator.judging.results import Usage
from evaluator.judging.setting_up import run_sh
from evaluator.judging.task import Task
from evaluator.limits.gpu import GpuWatch
from evaluator.limits.guarded import Guarded
from evaluator.limits.log import CappedLog
from evaluator.limits.memory import GIB, MemoryWatch
from evaluator.limits.seat import Seat, host_memory
from evaluator.proxy.serving import RunningServer
from evaluator.proxy.terms import Account, Terms

CANCELLED = threading.Event()
"""Set to end every phase that this process is running, with no result."""

_TICK_S = 0.1
_NEARLY_ALL = 0.85


class Cancelled(BaseException):
    pass


@dataclass(frozen=True)
class Outcome:
    account: Account
    usage: Usage
    out_of_memory: str | None
    log_tail: tuple[str, ...]


class Phase:
    def __init__(self, task: Task, terms: Terms, seat: Seat, isolated: bool) -> None:
        self._task, self._terms, self._seat, self._isolated = task, terms, seat, isolated
        self._gpu = GpuWatch(seat.card.uuid) if seat.card and seat.own_card else None

    def run(self) -> Outcome:
        task, terms, seat = self._task, self._terms, self._seat
        home, folder = task.evaluation.judge, task.work / "submission"
        with task.server(terms, seat.cpus) as server:
            self._began = time.monotonic()
            log = CappedLog(task.folder / f"{terms.phase}.log", task.rules.max_log_mb)
            with Guarded(
                run_sh(folder, f"--{terms.phase}"),
                home=home,
                folder=folder,
                variables=task.variables(self._isolated) | seat.variables(),
                cpus=seat.cpus,
                log=log,
                sandbox=task.sandbox(gpu=bool(seat.card)) if self._isolated else (),
            ) as agent:
                self._memory = MemoryWatch(agent.process.pid, own_shm=self._isolated)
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
        return Outcome(account, usage, out_of_memory, log_tail)

    def _watch(self, agent: Guarded, server: RunningServer) -> int | None:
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
        instance = self._seat.instance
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
