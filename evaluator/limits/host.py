"""Notice when the host runs short of disk or memory, so that no agent is blamed for it."""

import errno
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from evaluator.documents.errors import Failure
from evaluator.limits.capacity import available_memory
from evaluator.limits.memory import GIB

MAX_AGENT_DISK_GB = 20
"""An agent that holds more than this when the disk runs short has filled the disk itself."""

_FULL_DISK_BYTES, _FULL_DISK_INODES = 50e6, 100
# A failed write may have been deleted before any sample saw it, so a failure needs more margin.
_LOW_DISK_BYTES = 1e9
_QUOTA_PROBE_BYTES = 50_000_000
_LOW_MEMORY_BYTES = GIB / 4
_FIXES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some disk space."),
    errno.ENOMEM: "Free some memory.",
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files (ulimit -n)."),
}


class HostShortage(Failure):
    """The host lacked something that the rules promise. This is not counted against the agent."""


def describe_shortage(error: BaseException) -> str | None:
    """Return one line that explains `error`, if a shortage on this host caused it."""
    if isinstance(error, OSError) and error.errno in _FIXES:
        path = error.filename2 or error.filename  # A failed copy names its destination second.
        place = f"{path}: " if path else ""
        return f"{place}{error.strerror}. {_FIXES[error.errno]}"
    if isinstance(error, shutil.Error) and isinstance(failed := error.args[0], list):
        _, copy, why = failed[0]  # `copytree` keeps only the text of each file's error.
        codes = [code for code in _FIXES if os.strerror(code) in why]
        return describe_shortage(OSError(codes[0], os.strerror(codes[0]), copy)) if codes else None
    return str(error) if isinstance(error, HostShortage) else None


class HostMonitor:
    def __init__(self, *folders: Path) -> None:
        """Watch the host's memory, and the disks of the `folders` that the agent writes to."""
        self._folders = folders
        self._least_free = dict.fromkeys(folders, float("inf"))
        self.memory_is_low = self.memory_ran_out = False
        self.agent_filled_disk: str | None = None

    def check(self) -> None:
        """Take a sample. Raise `HostShortage` if a disk is full, as any write may have failed."""
        self.memory_is_low = available_memory() < _LOW_MEMORY_BYTES
        self.memory_ran_out |= self.memory_is_low
        for folder in self._folders:
            disk = os.statvfs(folder if folder.exists() else folder.parent)
            free = disk.f_bavail * disk.f_frsize
            self._least_free[folder] = min(self._least_free[folder], free)
            if disk.f_files and disk.f_favail < _FULL_DISK_INODES:
                self._report_disk(folder, "has run out of inodes")
            elif free < _FULL_DISK_BYTES:
                self._report_disk(folder, f"is full, with {free / 1e6:,.0f} MB free")

    def check_after_failure(self) -> None:
        """Raise `HostShortage` if a lack of disk space may explain the agent's failure."""
        for folder, free in self._least_free.items():
            if problem := _why_low(folder, free):
                self._report_disk(folder, problem)

    def _report_disk(self, folder: Path, problem: str) -> None:
        du = subprocess.run(["du", "-sB1", "--total", *self._folders], capture_output=True)
        used_gb = int(du.stdout.split()[-2]) / 1e9
        if used_gb <= MAX_AGENT_DISK_GB:
            raise _disk_shortage(folder, problem)
        self.agent_filled_disk = f"the agent filled the disk, with {used_gb:,.0f} GB of files."


def require_disk_space(folder: Path) -> None:
    """Raise `HostShortage` if the disk is so low that any failure would be blamed on it."""
    if folder.exists() and (problem := _why_low(folder, shutil.disk_usage(folder).free)):
        raise _disk_shortage(folder, problem)


def _disk_shortage(folder: Path, problem: str) -> HostShortage:
    return HostShortage(f"the disk of {folder} {problem}. Free some space.")


def _why_low(folder: Path, free: float) -> str | None:
    if free < _LOW_DISK_BYTES:
        return f"had only {free / 1e6:,.0f} MB free"
    return "has reached this account's quota" if _over_quota(folder) else None


def _over_quota(folder: Path) -> bool:
    """Try to reserve space, since most file systems leave quotas out of their free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, _QUOTA_PROBE_BYTES)
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False
