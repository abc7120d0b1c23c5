"""The files that make a new submission. Standard library only, since setup.py uses this too."""

import os
import shutil
from pathlib import Path

from evaluator.documents.errors import InputError

IN_WHEEL = "procgen_kit/install/starter-files"
"""Not a valid module's name, so `models` and the rest can never be imported from there."""

_PARTS = (
    *("aicrowd.json", "run.sh", "train.py", "rollout.py", "requirements.txt", "constraints.txt"),
    *("experiments", "models", "envs", "algorithms", "procgen_kit", "evaluator"),
    *("README.md", "LICENSE", "docs", "examples", "deploy", "benchmarks", "tests"),
    *("pyproject.toml", "setup.py", "MANIFEST.in", ".ci", ".gitignore", ".gitattributes"),
)


def write_starter(folder: Path) -> None:
    """Copy them into `folder`, from the wheel or else from the submission that holds this file."""
    root = Path(__file__).parents[2]
    source = root / IN_WHEEL if (root / IN_WHEEL).is_dir() else root
    parts = [name for name in _PARTS if (source / name).exists()]
    if taken := [name for name in parts if os.path.lexists(folder / name)]:
        names = ", ".join(taken[:3]) + (" and more" if taken[3:] else "")
        raise InputError(f"{folder}: it already has {names}. Name a new folder, or move those.")
    if any(folder.resolve().is_relative_to((source / name).resolve()) for name in parts):
        raise InputError(f"{folder}: that is inside the files to copy. Name a folder elsewhere.")
    caches = shutil.ignore_patterns("__pycache__")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in parts:
            if (source / name).is_dir():
                shutil.copytree(source / name, folder / name, ignore=caches)
            else:
                shutil.copy(source / name, folder / name)
    except OSError as error:
        why = error.strerror or error  # copytree gives a list of causes.
        raise InputError(f"{folder}: cannot be written ({why}). Name another folder.") from None
