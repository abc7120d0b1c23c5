"""Build the C files for this CPU, once, and load it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from evaluator.documents.errors import Failure
from evaluator.documents.storage import atomic_file, cache_folder

_SOURCE = Path(__file__).with_name("program.c")
# Only gcc's OpenMP is torch's own. With another, two pools of threads would fight for the cores.
_FLAGS = "-O2 -march=native -ffp-contract=fast -freciprocal-math -fopenmp -shared -fPIC"


class NoKernels(Failure):
    """They could not be built, or cannot do what is asked. That costs speed, never the run."""


@functools.cache
def compiled(extra_flags: str = "") -> ctypes.CDLL:
    library, address, number = _built(extra_flags), ctypes.c_void_p, ctypes.c_long
    library.memory_size.argtypes, library.memory_size.restype = [address, number], number
    library.run.argtypes, library.run.restype = [address, address, number, address, number], None
    return library


def _built(extra_flags: str) -> ctypes.CDLL:
    command = ["gcc", *shlex.split(f"{_FLAGS} {extra_flags}"), str(_SOURCE), "-lm"]
    facts = repr([_FLAGS, extra_flags, sorted(torch.cpu.get_capabilities().items())])
    sources = b"".join(map(Path.read_bytes, sorted(_SOURCE.parent.glob("*.[ch]"))))
    name = hashlib.sha256(facts.encode() + sources).hexdigest()[:16]
    kept = cache_folder() / "kernels" / f"{name}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, kept.name)
        try:
            subprocess.run([*command, "-o", built], capture_output=True, check=True, timeout=120)
            library = ctypes.CDLL(str(built))
        except FileNotFoundError:
            raise NoKernels("gcc is not installed (sudo apt-get install gcc)") from None
        except subprocess.CalledProcessError as error:
            raise NoKernels(f"gcc failed: {os.fsdecode(error.stderr).strip()[-300:]}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoKernels(str(error)) from None
        with suppress(OSError):  # With no cache, it is built each time.
            kept.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(kept) as file:
                file.write(built.read_bytes())
    return library
