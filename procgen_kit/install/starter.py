"""Write or upgrade a submission's files. setup.py imports this: use only the standard library."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from evaluator import __version__
from evaluator.documents.errors import InputError

# Not a valid module name, so `models` and the other plugins can never be imported from here.
STARTER_IN_WHEEL = "procgen_kit/install/starter-files"
KIT_FILES = (  # An upgrade replaces these. pyproject.toml lists the dependencies that are pinned.
    *("procgen_kit", "evaluator", "run.sh", "train.py", "rollout.py"),
    *("constraints.txt", "pyproject.toml", "setup.py", "MANIFEST.in"),
)
_USER_FILES = (
    *("aicrowd.json", "requirements.txt", "experiments", "models", "envs", "algorithms", "tests"),
    *(
        "README.md",
        "CHANGELOG.md",
        "LICENSE",
        "docs",
        "examples",
        "deploy",
        ".gitignore",
        ".gitattributes",
    ),
)
_NOTE = (
    b"> `pretrained/`, `benchmarks/`, `.ci/` and the kit's tests are not in this folder. They "
    b"are in a clone of procgen-kit.\n"
)


def write_starter(folder: Path) -> None:
    """Write a new submission into `folder`, without overwriting any file."""
    sources = _find_sources(*KIT_FILES, *_USER_FILES)
    if taken := [name for name in sources if os.path.lexists(folder / name)]:
        names = ", ".join(taken[:3]) + (" and more" if taken[3:] else "")
        raise InputError(f"{folder}: it already has {names}. Choose a new folder, or move those.")
    if any(folder.resolve().is_relative_to(source.resolve()) for source in sources.values()):
        raise InputError(f"{folder}: it is inside the files to copy. Choose a folder elsewhere.")
    folder.mkdir(parents=True, exist_ok=True)
    _install(sources, folder)


def upgrade_kit(folder: Path, backup: Path) -> list[str]:
    """Replace the kit files that differ, and return their names. The old ones go to `backup`."""
    version_file = folder / "evaluator/__init__.py"
    if not ((folder / "aicrowd.json").is_file() and version_file.is_file()):
        fix = "Give a folder that has aicrowd.json and evaluator/, or run: procgen-kit init DIR"
        raise InputError(f"{folder}: not a submission. {fix}")
    if Path(__file__).parents[1].resolve() == (folder / "procgen_kit").resolve():
        fix = "Clone or pip install a newer kit elsewhere, and run its `init --upgrade DIR`."
        raise InputError(f"{folder}: cannot be upgraded by its own copy of the kit. {fix}")
    for old in re.findall(r'__version__ = "(.*)"', version_file.read_text(errors="replace")):
        theirs, ours = ([int(n) for n in re.findall(r"\d+", v)[:3]] for v in (old, __version__))
        if theirs > ours:
            raise InputError(f"{folder}: {old} to {__version__} is a downgrade. Use a newer kit.")
    sources = _find_sources(*KIT_FILES).items()
    changed = {name: path for name, path in sources if _contents(path) != _contents(folder / name)}
    if changed:
        _install(changed, folder, backup)
    return list(changed)


def _find_sources(*names: str) -> dict[str, Path]:
    """Locate each file to copy: in the wheel, or else in the submission that holds this module."""
    root = Path(__file__).parents[2]
    root = root / STARTER_IN_WHEEL if (root / STARTER_IN_WHEEL).is_dir() else root
    sources = {name: root / name for name in names if (root / name).exists()}
    if "tests" in sources and (root / "tests/install/starter").is_dir():  # The kit's repository.
        sources["tests"] = root / "tests/install/starter"
    return sources


def _contents(top: Path) -> dict[Path, tuple[bytes, int]]:
    """Return the bytes and the executable bit of each file at or under `top`, except bytecode."""
    files = (p for p in [top, *top.rglob("*")] if p.is_file() and p.suffix != ".pyc")
    return {p.relative_to(top): (p.read_bytes(), p.stat().st_mode & 0o100) for p in files}


def _install(sources: dict[str, Path], folder: Path, backup: Path | None = None) -> None:
    """Copy all of `sources` into `folder`, or none. Files in the way are moved to `backup`."""
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        moves = []
        if backup:
            Path(staging, "backup").mkdir()
            Path(staging, "backup/.gitignore").write_text("*\n")
            Path(staging, "backup/CACHEDIR.TAG").touch()  # The judge skips a folder with this file.
            moves.append((Path(staging, "backup"), backup))
        for name, source in sources.items():
            if source.is_dir():
                shutil.copytree(source, Path(staging, name), ignore=lambda *_: ["__pycache__"])
            else:
                shutil.copy(source, staging)
            if backup and os.path.lexists(folder / name):
                moves.append((folder / name, backup / name))
            moves.append((Path(staging, name), folder / name))
        _adapt_manual(Path(staging))
        _move_all_or_none(moves)


def _adapt_manual(folder: Path) -> None:
    """Drop the README's lines on pretrained/, and add `_NOTE` to pages that name omitted files."""
    if (readme := folder / "README.md").exists():  # An upgrade copies no manual.
        readme.write_bytes(re.sub(rb".*pretrained/.*\n", b"", readme.read_bytes()))
    for page in folder.glob("docs/*.md"):
        if re.search(rb"pretrained/|benchmarks/|tests/|\.ci/", text := page.read_bytes()):
            page.write_bytes(_NOTE + b"\n" + text.removeprefix(_NOTE).lstrip())


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:  # Ctrl-C too.
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        raise
