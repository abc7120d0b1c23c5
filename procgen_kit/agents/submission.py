"""Find the submission whose plugins and experiments a Python script or a notebook uses."""

import os
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.rules.manifest import MANIFEST

PathLike = str | os.PathLike[str]


def find_submission(given: PathLike | None, *near: Path) -> Path:
    """Return `given`, or the first submission around the current folder, `near`, or this kit."""
    if given := given or os.environ.get("PROCGEN_KIT_SUBMISSION"):
        if not Path(given, MANIFEST).is_file():
            raise InputError(f"{given}: no {MANIFEST} here. Name a submission's folder.")
        return Path(given).resolve()
    for start in (Path.cwd(), *(each.resolve() for each in near), Path(__file__).parents[2]):
        for folder in (start, *start.parents):
            if (folder / MANIFEST).is_file():
                return folder
    raise InputError(
        f"no {MANIFEST} here or above. Pass the folder that has the plugins as submission=..., "
        "or start one: procgen-kit init DIR"
    )
