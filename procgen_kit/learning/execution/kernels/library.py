"""Compile the C kernels for this CPU, cache the shared library on disk, and load it."""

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
# gcc shares its OpenMP runtime with torch. Another compiler's would add a competing thread pool.
_FLAGS = "-O2 -march=native -ffp-contract=fast -freciprocal-math -fopenmp -shared -fPIC"


class KernelError(Failure):
    """The kernels cannot be built, or cannot run this model. The run falls back to torch."""


@functools.cache
def load_library(extra_flags: str = "") -> ctypes.CDLL:
    library = _load_or_build(extra_flags)
    address, number = ctypes.c_void_p, ctypes.c_long
    library.memory_size.argtypes, library.memory_size.restype = [address, number], number
    library.run.argtypes, library.run.restype = [address, address, number, address, number], None
    return library


def _load_or_build(extra_flags: str) -> ctypes.CDLL:
    command = ["gcc", *shlex.split(f"{_FLAGS} {extra_flags}"), str(_SOURCE), "-lm"]
    options = repr([_FLAGS, extra_flags, sorted(torch.cpu.get_capabilities().items())])
    sources = b"".join(map(Path.read_bytes, sorted(_SOURCE.parent.glob("*.[ch]"))))
    name = hashlib.sha256(options.encode() + sources).hexdigest()[:16]
    cached = cache_folder() / "kernels" / f"{name}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, cached.name)
        try:
            subprocess.run([*command, "-o", built], capture_output=True, check=True, timeout=120)
            library = ctypes.CDLL(str(built))
        except FileNotFoundError:
            raise KernelError("gcc is not installed (sudo apt-get install gcc)") from None
        except subprocess.CalledProcessError as error:
            raise KernelError(f"gcc failed: {os.fsdecode(error.stderr).strip()[-300:]}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KernelError(str(error)) from None
        with suppress(OSError):  # If the cache is not writable, every process compiles again.
            cached.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(cached) as file:
                file.write(built.read_bytes())
    return library
