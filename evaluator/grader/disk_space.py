"""Start only the work that the grader's disk has room for, so that no team can fill it."""

import functools
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from evaluator.grader.folder import GraderFolder
from evaluator.judging.attempts import COPY_ALLOWANCE
from evaluator.limits.files import measure_files, remove_folder
from evaluator.limits.host import HostShortage
from evaluator.rules.rules import Rules

_MARGIN_GB = 1  # With less free, any failure would be blamed on the disk.


def runs_that_disk_fits(folder: GraderFolder, rules: Rules) -> int:
    """Return how many set-ups or runs could all reach the rules' limit on files."""
    return max(0, int(_free_gb(folder) / _needed_gb(rules)))


def make_room(folder: GraderFolder, rules: Rules, in_use: Collection[Path]) -> None:
    """Delete the oldest environments, outside the caches `in_use`, until one run fits.

    Raises `HostShortage`, and keeps them, if deleting them all would not be enough.
    """
    environments = folder.path.glob("cache/*/environments/*")
    idle = [each for each in environments if each.parents[1] not in in_use]
    idle.sort(key=lambda path: os.lstat(path).st_mtime, reverse=True)
    while not runs_that_disk_fits(folder, rules):
        if not idle or _free_gb(folder, after_deleting=idle) < _needed_gb(rules):
            raise HostShortage(
                f"the rules need {_needed_gb(rules) + _MARGIN_GB:,.3g} GB free on the disk of "
                f"{folder.path}. Free some space, or lower rules.max_disk_gb."
            )
        remove_folder(idle.pop())


def _needed_gb(rules: Rules) -> float:
    return (1 + COPY_ALLOWANCE) * rules.max_disk_gb


def _free_gb(folder: GraderFolder, after_deleting: Collection[Path] = ()) -> float:
    """The evaluations and the caches may be links to other disks."""
    freed: defaultdict[int, float] = defaultdict(float)  # Bytes, by device.
    for environment in after_deleting:
        status = environment.lstat()
        freed[status.st_dev] += _environment_bytes(environment, status.st_mtime_ns)
    subfolders = folder.evaluations, folder.path / "cache"
    paths = [path if path.is_dir() else folder.path for path in subfolders]
    free = (shutil.disk_usage(path).free + freed[path.stat().st_dev] for path in paths)
    return min(free) / 1e9 - _MARGIN_GB


@functools.cache
def _environment_bytes(environment: Path, last_used: int) -> float:
    """Measure an environment once after each use, since a waiting grader asks at every poll."""
    usage = measure_files([environment])
    is_partly_measured = usage.excess(max_gb=math.inf)
    return math.inf if is_partly_measured else usage.size
