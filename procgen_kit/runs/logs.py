"""Send what a process prints, its C libraries included, to a run's logs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def redirect(output: Path, errors: Path) -> None:
    for stream, descriptor, path in ((sys.stdout, 1, output), (sys.stderr, 2, errors)):
        stream.flush()
        with path.open("a") as log:
            os.dup2(log.fileno(), descriptor)


@contextmanager
def redirected(path: Path) -> Iterator[None]:
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    redirect(path, path)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
