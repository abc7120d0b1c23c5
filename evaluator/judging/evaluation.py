"""Judge a submission on every game and seed that has no result yet in the evaluation folder."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from evaluator.judging.attempts import remove_scratch
from evaluator.judging.folder import EvaluationFolder, remove_folder
from evaluator.judging.game import evaluator_fault, judge_game
from evaluator.judging.phase import CANCELLED
from evaluator.judging.results import GameResult, Verdict
from evaluator.judging.task import GameTask
from evaluator.limits.allocation import host_memory
from evaluator.limits.memory import GIB
from evaluator.rules.rules import Rules

Executor = Callable[[GameTask], GameResult]
"""A blocking call of `judge_game`, local or remote. Raises `Cancelled` once `CANCELLED` is set."""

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
    jobs_per_host: int | None = None,
    hidden: tuple[Path, ...] = (),
) -> Iterator[Callable[[], bool]]:
    """Judge unfinished (game, seed) pairs in threads. Yields a function that tells if all are done.

    Leaving the block early cancels the runs in progress, which a later call continues.
    """
    record, pairs = folder.record(), folder.unfinished()
    host_jobs = jobs_per_host or min(jobs, len(pairs))

    def judge(game: str, seed: int) -> None:
        task = GameTask(folder, record, game, seed, environment, host_jobs, isolate, hidden)
        try:
            result = executor(task)
        except Exception as error:  # For example, the cluster node that ran the task was lost.
            result = evaluator_fault(task, error)
        finally:
            (task.folder / "progress.json").unlink(missing_ok=True)
        folder.write_result(result)
        if result.verdict is not Verdict.EVALUATOR_FAULT:
            remove_scratch(task)

    for pair in pairs:
        (folder.game(*pair) / "result.json").unlink(missing_ok=True)  # Clear an EVALUATOR_FAULT.
        (folder.game(*pair) / "progress.json").unlink(missing_ok=True)
    CANCELLED.clear()
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(judge, *pair) for pair in pairs]
        yield lambda: all(future.done() for future in futures)
        for future in futures:
            future.result()
    finally:
        CANCELLED.set()
        pool.shutdown(cancel_futures=True)
        remove_folder(folder.prepared)
