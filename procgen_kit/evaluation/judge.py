"""Judge the runs that some evaluations lack, here or on a cluster, and reuse all that can be."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from evaluator.games import library
from evaluator.judging.evaluation import TaskExecutor, judge_in_background
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.game import judge_detached
from evaluator.judging.isolation import Isolation
from evaluator.judging.results import is_conclusive
from evaluator.judging.set_up import SetUpTask, set_up
from evaluator.judging.task import GameTask
from evaluator.limits.allocation import runs_that_fit
from evaluator.limits.capacity import count_cpus
from evaluator.limits.files import remove_folder
from procgen_kit.evaluation.store import EvaluationStore, ended_cleanly

_POLL_INTERVAL_S = 0.25

Pair = tuple[str, int]


class PendingRun(NamedTuple):
    folder: EvaluationFolder
    game: str
    seed: int


class JudgeOptions(NamedTuple):
    jobs: int | None
    ray_address: str | None
    isolation: Isolation


class Judge:
    """Judges evaluations that have the same rules. The caller holds their folders' locks."""

    def __init__(
        self,
        store: EvaluationStore,
        folders: Sequence[EvaluationFolder],
        options: JudgeOptions,
        say: Callable[[str], None],
    ) -> None:
        self._store, self._folders, self._options, self._say = store, folders, options, say
        self._rules = folders[0].record().plan.rules
        self._isolation = replace(options.isolation, hidden=store.secret_paths())
        self._has_copied_judge = False
        self._cleanup = ExitStack()
        self._machines: tuple[TaskExecutor, int] | None = None
        self.runs_trained = 0

    def close(self) -> None:
        self._cleanup.close()
        for folder in self._folders:
            remove_folder(folder.prepared)
            remove_folder(folder.set_up_tmp)

    @property
    def capacity(self) -> int:
        """The number of runs to judge at once."""
        return self._join_machines()[1]

    def reuse_runs(self, seeds: Sequence[int]) -> list[PendingRun]:
        """Reuse what can be, and return the runs of `seeds` that have no current result."""
        isolated = not self._isolation.why_absent()
        runs = []
        for folder in self._folders:
            pairs = [pair for pair in folder.record().plan.pairs if pair[1] in seeds]
            self._store.reuse_runs(folder, self._lacking(folder, pairs), isolated)
            runs += [PendingRun(folder, *pair) for pair in self._lacking(folder, pairs)]
        return sorted(runs, key=lambda run: (run.seed, run.game))

    def judge(self, seeds: Sequence[int], show_progress: Callable[[], object]) -> None:
        """Give every run of `seeds` a result. `show_progress` is called four times a second."""
        library.locate()  # Download the engine once here, rather than in each run's env server.
        unfinished = dict.fromkeys(run.folder for run in self.reuse_runs(seeds))
        if unfinished and not self._has_copied_judge:
            self._has_copied_judge = True
            for folder in self._folders:  # An earlier release may have begun it.
                folder.copy_judge()
        for folder in unfinished:
            task = SetUpTask(folder, self._store.environment(folder), self._isolation)
            set_up(task, threading.Event())
        # Only now are the libraries known, so more runs may turn out to be current.
        if not (runs := self.reuse_runs(seeds)):
            return
        executor, capacity = self._join_machines()
        jobs = min(capacity, len(runs))
        tasks = [self._prepare_task(run, jobs) for run in runs]
        with judge_in_background(tasks, jobs, executor) as all_done:
            done = False
            while not done:
                time.sleep(_POLL_INTERVAL_S)
                done = all_done()
                show_progress()
        self.runs_trained += len(tasks)

    def _lacking(self, folder: EvaluationFolder, pairs: list[Pair]) -> list[Pair]:
        return [pair for pair in pairs if not self._has_result(PendingRun(folder, *pair))]

    def _has_result(self, run: PendingRun) -> bool:
        folder, game, seed = run
        result = folder.result(game, seed)
        if not (result and is_conclusive(result) and self._store.is_current(result, folder)):
            return False
        if self._rules.time_limits or ended_cleanly(result):
            return True
        # Every later idea is measured against a baseline, so the next command repeats a crash once.
        return any(folder.path.glob(f"superseded/{game}-{seed}-*"))

    def _prepare_task(self, run: PendingRun, jobs: int) -> GameTask:
        folder, game, seed = run
        if is_conclusive(folder.result(game, seed)):
            self._say(f"{game}-{seed} crashed or had other libraries. It moves to superseded/.")
            folder.set_aside(game, seed, "superseded")
        environment, record = self._store.environment(folder), folder.record()
        task = GameTask(folder, record, game, seed, environment, jobs, self._isolation)
        return replace(task, set_up_isolated=not self._isolation.why_absent())

    def _join_machines(self) -> tuple[TaskExecutor, int]:
        jobs, address, _ = self._options
        if not self._machines and address:
            from procgen_kit.cluster.executor import join_cluster

            # Workers import the evaluation's own copy of `evaluator`, as local env servers do.
            joining = join_cluster(address, self._folders[0].judge, self._say)
            cluster = self._cleanup.enter_context(joining)
            self._machines = cluster.judge, jobs or cluster.capacity(self._rules)
        if jobs and not self._rules.share_host:
            jobs = min(jobs, count_cpus())  # Any more would only wait for a CPU.
        self._machines = self._machines or (judge_detached, jobs or runs_that_fit(self._rules))
        return self._machines
