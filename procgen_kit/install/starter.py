"""The files that make a new submission. Standard library only, since setup.py uses this too."""

import os
import shutil
import tempfile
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Half a copy would bar a retry.
            copies = [_copy(source / name, Path(scratch, name)) for name in parts]
            for copy in copies:
                copy.rename(folder / copy.name)
    except OSError as error:
        why = error.args[0][0][-1] if isinstance(error, shutil.Error) else error.strerror
        raise InputError(f"{folder}: cannot be written ({why}). Name another folder.") from None


def _copy(source: Path, target: Path) -> Path:
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)
    return target
