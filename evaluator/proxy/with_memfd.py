"""`python with_memfd.py MODULE`: run a module with `os.memfd_create` and `fcntl`'s seals defined.

Python builds for old systems, such as conda's, leave these out although the host has them. The
module may be an earlier release's env server, which continues the evaluations that it began.
"""

import ctypes
import fcntl
import os
import runpy
import sys


def memfd_create(name: str, flags: int) -> int:
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(os.fsencode(name), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def define_memfd() -> None:
    # The values are those of Linux's <linux/memfd.h> and <linux/fcntl.h>.
    vars(os).update(memfd_create=memfd_create, MFD_CLOEXEC=1, MFD_ALLOW_SEALING=2)
    vars(fcntl).update(F_ADD_SEALS=1033, F_SEAL_SEAL=1, F_SEAL_SHRINK=2, F_SEAL_GROW=4)


if __name__ == "__main__":
    define_memfd()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
