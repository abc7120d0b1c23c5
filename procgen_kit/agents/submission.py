"""Find the submission that a command, a Python script or a notebook works on."""

import os
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.rules.manifest import MANIFEST

PathLike = str | os.PathLike[str]


def named_submission(given: PathLike | None) -> PathLike | None:
    """Return `given`, or else the folder whose run.sh was called, if there is one."""
    return given or os.environ.get("PROCGEN_KIT_SUBMISSION")


def find_submission(given: PathLike | None, *near: Path, needs_manifest: bool = True) -> Path:
    """Return the named submission, or else the first at or above the current folder or `near`.

    An agent that is not built on the kit may have no manifest. To accept such a folder when it is
    named, pass `needs_manifest=False`.
    """
    if named := named_submission(given):
        if needs_manifest and not Path(named, MANIFEST).is_file():
            raise InputError(f"{named}: no {MANIFEST} here. Name a submission's folder.")
        return Path(named).resolve()
    for start in (Path.cwd(), *(each.resolve() for each in near)):
        for folder in (start, *start.parents):
            if (folder / MANIFEST).is_file():
                return folder
    raise InputError(
        f"no {MANIFEST} here or above. Run this inside a submission's folder (in Python, pass "
        "submission=...), or start one: procgen-kit init DIR"
    )
