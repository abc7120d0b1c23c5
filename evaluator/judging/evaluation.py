"""Judge an evaluation's unfinished runs in parallel, and store their results."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from evaluator.judging.game import store_fault
from evaluator.judging.results import is_conclusive
from evaluator.judging.task import GameTask
from evaluator.limits.files import remove_folder

TaskExecutor = Callable[[GameTask, threading.Event], None]
"""A blocking call of `judge_game`, local or remote. Raises `Cancelled` once the event is set."""


@contextmanager
def judge_in_background(
    tasks: Sequence[GameTask], jobs: int, executor: TaskExecutor
) -> Iterator[Callable[[], bool]]:
    """Judge `tasks` in order, in `jobs` threads. Yields a function that tells if all are done.

    Leaving the block early cancels the runs in progress, which a later call continues.
    """
    folders = {task.evaluation for task in tasks}
    cancelled = threading.Event()

    def judge(task: GameTask) -> None:
        try:
            executor(task, cancelled)
        except Exception as error:  # For example, a cluster lost the task on every attempt.
            store_fault(task, cancelled, error)

    for folder in folders:
        for pair in folder.damaged():
            folder.set_aside(*pair, "damaged")
    for task in tasks:
        (task.folder / "progress.json").unlink(missing_ok=True)
        earlier = task.evaluation.result(task.game, task.seed)
        if earlier and not is_conclusive(earlier):
            (task.folder / "result.json").unlink()
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = [pool.submit(judge, task) for task in tasks]
        yield lambda: all(future.done() for future in futures)
        for future in futures:
            future.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        for folder in folders:
            remove_folder(folder.prepared)
