"""Run Python functions on torch's own threads.

Between parallel operations, torch's OpenMP threads spin for some milliseconds. Any other thread
pool has to compete with them for the cores, and was measured to be slower than a single thread.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

T = TypeVar("T")
_MIN_ROWS_PER_THREAD = 16
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# The entry point of `#pragma omp parallel`, in the OpenMP runtime that torch has loaded.
_run_on_team = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_run_on_team.argtypes = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_run_on_team.restype = None


def by_rows_in_parallel(function: Callable[[slice], object], rows: int) -> None:
    """Divide `rows` rows among the threads, and call `function` with each thread's slice."""
    count = max(1, min(torch.get_num_threads(), rows // _MIN_ROWS_PER_THREAD))
    in_parallel(function, [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)])


def in_parallel(function: Callable[[T], object], items: Sequence[T]) -> None:
    """Call `function` on each item, in order of starting. It gains only by releasing the GIL.

    Each call runs without gradients, and its own torch operations use one thread.
    """
    waiting = iter(items)
    errors: list[BaseException] = []

    def work(_: object) -> None:
        try:
            with torch.no_grad():
                for item in waiting:
                    function(item)
        except BaseException as error:  # ctypes would print it and go on.
            errors.append(error)

    threads = torch.get_num_threads()
    if threads == 1 or len(items) == 1 or is_in_torch_dispatch_mode():
        work(None)
    else:
        _run_on_team(_Task(work), None, threads, 0)
    if errors:
        raise errors[0]
