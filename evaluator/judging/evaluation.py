"""Judge a submission on every game and seed that has no result yet in the evaluation folder."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from evaluator.judging.attempts import remove_scratch
from evaluator.judging.folder import EvaluationFolder, remove_folder
from evaluator.judging.game import evaluator_fault, judge_game
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.task import GameTask
from evaluator.limits.allocation import host_memory
from evaluator.limits.memory import GIB
from evaluator.rules.rules import Rules

Executor = Callable[[GameTask, threading.Event], GameResult]
"""A blocking call of `judge_game`, local or remote. Raises `Cancelled` once the event is set."""

_GIB_PER_SHARED_GAME = 3


def default_jobs(rules: Rules) -> int:
    """Return how many runs to judge at once: 1, for reliable timings, unless `share_host`."""
    if not rules.share_host:
        return 1
    by_memory = host_memory() // (_GIB_PER_SHARED_GAME * GIB)
    return max(1, min(len(os.sched_getaffinity(0)), by_memory, len(rules.games) * rules.seeds))


@contextmanager
def judge_in_background(
    folder: EvaluationFolder,
    environment: Path,
    jobs: int,
    isolate: bool,
    executor: Executor = judge_game,
    hidden: tuple[Path, ...] = (),
    require_isolation: bool = False,
) -> Iterator[Callable[[], bool]]:
    """Judge unfinished (game, seed) pairs in threads. Yields a function that tells if all are done.

    Leaving the block early cancels the runs in progress, which a later call continues.
    """
    record, pairs = folder.record(), folder.unfinished()
    jobs = max(1, min(jobs, len(pairs)))
    cancelled = threading.Event()

    def judge(game: str, seed: int) -> None:
        isolation = isolate, hidden, require_isolation
        task = GameTask(folder, record, game, seed, environment, jobs, *isolation)
        try:
            result = executor(task, cancelled)
        except Exception as error:  # For example, a cluster lost the task on every attempt.
            result = evaluator_fault(task, error)
        finally:
            (task.folder / "progress.json").unlink(missing_ok=True)
        folder.write_result(result)
        if result.verdict is not Verdict.EVALUATOR_FAULT:
            remove_scratch(task)

    folder.set_aside_damaged()
    for pair in pairs:
        (folder.game(*pair) / "result.json").unlink(missing_ok=True)  # Clear an EVALUATOR_FAULT.
        (folder.game(*pair) / "progress.json").unlink(missing_ok=True)
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(judge, *pair) for pair in pairs]
        yield lambda: all(future.done() for future in futures)
        for future in futures:
            future.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        remove_folder(folder.prepared)
