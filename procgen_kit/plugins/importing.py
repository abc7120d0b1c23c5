"""Keep the garbage collector away from torch's and RLlib's modules."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected_libraries() -> Iterator[None]:
    """Goes around an import that may be the first of RLlib.

    Those modules make objects that live as long as the process. Searching them for garbage, again
    and again as they load and once more at the exit, takes seconds of every command.
    """
    # Only once, or a finished run's cycles would be frozen too, with the tensors in them.
    if "ray.rllib" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if "ray.rllib" in sys.modules:
            gc.freeze()
        gc.enable()
