"""Which of a submission's files are judged, and a copy of them that later edits cannot reach."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_NEVER_AT_TOP = re.compile(r"outputs|evaluations|nohup\.out|.*\.log")
_NEVER = {".git", "__pycache__"}
_MARKS_OF_NO_SOURCE = ("pyvenv.cfg", ".evaluation", ".sweep", ".report", "CACHEDIR.TAG")


@dataclass(frozen=True)
class SubmissionFiles:
    root: Path
    names: list[Path]
    left_out: list[str]
    """A sentence for each file that was stripped."""

    def digest(self) -> str:
        """Of the names, the contents, and which are executable."""
        digest = hashlib.sha256()
        for name in self.names:
            path = self.root / name
            content = os.fsencode(_link_target(path)) if path.is_symlink() else path.read_bytes()
            kind = "link" if path.is_symlink() else path.stat().st_mode & 0o100
            digest.update(os.fsencode(f"{name}\0{kind}\0{len(content)}\0") + content)
        return digest.hexdigest()

    def copy_to(self, folder: Path) -> "SubmissionFiles":
        for name in self.names:
            source, copy = self.root / name, folder / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():
                copy.symlink_to(_link_target(source))
            else:
                shutil.copy(source, copy)
        return SubmissionFiles(folder, self.names, self.left_out)


def select_files(root: Path, most_mb: float) -> SubmissionFiles:
    """What git tracks or would track; outside git, all but environments, caches and results."""
    listed = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard") or ""
    names = set(map(Path, filter(None, listed.split("\0"))))
    kept, left_out = [], []
    for name in sorted(_expanded(root, names if Path("run.sh") in names else [Path()])):
        path = root / name
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
            left_out.append(f"{name} was left out: it is a link to outside the submission.")
        elif not path.is_symlink() and path.stat().st_size > most_mb * 1e6:
            left_out.append(f"{name} was left out: it is over {most_mb:g} MB.")
        else:
            kept.append(name)
    return SubmissionFiles(root, kept, left_out)


def _expanded(root: Path, names: Iterable[Path]) -> Iterator[Path]:
    """The files and links among `names` and beneath them. git lists a submodule as one name."""
    for name in names:
        path = root / name
        if not _is_source(root, name):
            continue
        if path.is_symlink() or path.is_file():
            yield name
        elif path.is_dir():
            yield from _expanded(root, [name / child.name for child in path.iterdir()])


def _is_source(root: Path, name: Path) -> bool:
    if _NEVER & set(name.parts) or any(map(_NEVER_AT_TOP.fullmatch, name.parts[:1])):
        return False
    with suppress(OSError):  # Where this command's own output goes, as in `> result.json`.
        if any(os.path.samestat((root / name).stat(), os.fstat(output)) for output in (1, 2)):
            return False
    folders = [name, *name.parents][:-1]
    return not any((root / f / mark).exists() for f in folders for mark in _MARKS_OF_NO_SOURCE)


def _link_target(link: Path) -> str:
    """Relative, so that the copy points into the snapshot and not back at the original."""
    return os.path.relpath(os.path.realpath(link), link.parent)


def commit_of(root: Path) -> str | None:
    """The commit, with `+changes` if the files differ from it. None if git does not track them."""
    if not git(root, "ls-files", "run.sh") or not (commit := git(root, "rev-parse", "HEAD")):
        return None
    return commit.strip() + ("+changes" if git(root, "status", "--porcelain", ".") else "")


def git(root: Path, *arguments: str) -> str | None:
    try:
        output = subprocess.check_output(["git", "-C", root, *arguments], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(output)
