"""A submitted commit: whether it can be judged, and its files.

The hook and `procgen-kit submit` make the same checks.
"""

import os
import posixpath
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evaluator.documents.errors import InputError
from evaluator.documents.parser import MAX_BYTES, parse_json, parse_yaml
from evaluator.grader.repository import GitError, Repository
from evaluator.rules.manifest import MANIFEST, Manifest

# A few kilobytes of git objects can name billions of files.
MAX_LISTING_BYTES = 2_000_000
MAX_TOTAL_MB = 500

_EXECUTABLE, _LINK, _SUBMODULE = "100755", "120000", "160000"


class Entry(NamedTuple):
    mode: str
    blob: str
    size: int


class Commit:
    def __init__(self, repository: Repository, sha: str) -> None:
        self.repository, self.sha = repository, sha
        self.entries = dict(self._listed())

    def check(self, max_file_mb: float) -> Manifest:
        """Its manifest, or an `InputError` with a line for each reason not to judge it."""
        if problems := list(self._unfit_files(max_file_mb)):
            raise InputError("\n".join(problems[:20]))
        if (script := self.read("run.sh")) is None:
            raise InputError("run.sh: not at the top of the commit. Commit it there.")
        if b"\r\n" in script:
            raise InputError("run.sh: has Windows line endings. Commit it with LF.")
        manifest = self.manifest()
        if self.uses_the_kit:
            if (experiment := self.read(manifest.experiment)) is None:
                raise InputError(
                    f"{MANIFEST}: experiment is {manifest.experiment!r}, which is not in the "
                    "commit. Commit it, or name another."
                )
            parse_yaml(experiment, manifest.experiment)
        return manifest

    def manifest(self) -> Manifest:
        text = self.read(MANIFEST)
        return Manifest() if text is None else parse_json(text, MANIFEST).read_as(Manifest)

    @property
    def uses_the_kit(self) -> bool:
        return "procgen_kit/__init__.py" in self.entries

    def read(self, name: str) -> bytes | None:
        """A small file, by way of any links."""
        if not name.isprintable():
            return None
        match self._follow(name):
            case [blob, "blob", size] if int(size) <= MAX_BYTES:
                return self.repository.read("cat-file", "blob", blob)
            case [_, "blob", _]:
                raise InputError(f"{name}: larger than {MAX_BYTES:,} bytes. Is it the right file?")
        return None

    def export(self, folder: Path) -> list[Path]:
        """Write out a checked commit, byte for byte: `git archive` obeys its .gitattributes."""
        pipe, command = subprocess.PIPE, self.repository.command("cat-file", "--batch")
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as git:
            assert git.stdin and git.stdout
            # Links go last, so that nothing is written through one.
            for name, entry in sorted(self.entries.items(), key=lambda e: e[1].mode == _LINK):
                git.stdin.write(f"{entry.blob}\n".encode())
                git.stdin.flush()
                if b" blob " not in git.stdout.readline():
                    raise GitError(f"{self.repository.path}: has lost the content of {name}.")
                content, path = git.stdout.read(entry.size + 1)[:-1], folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if entry.mode == _LINK:
                    path.symlink_to(os.fsdecode(content))
                else:
                    path.write_bytes(content)
                    path.chmod(0o755 if entry.mode == _EXECUTABLE else 0o644)
        return sorted(map(Path, self.entries))

    def _listed(self) -> Iterator[tuple[str, Entry]]:
        command = self.repository.command("ls-tree", "-rtlz", "--full-tree", self.sha)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as git:
            assert git.stdout
            listing = git.stdout.read(MAX_LISTING_BYTES + 1)
            if len(listing) > MAX_LISTING_BYTES:
                git.kill()
                raise InputError("the commit has too many files. Keep it to some 15,000.")
        if git.returncode:
            raise GitError(f"{self.repository.path}: the commit {self.sha} cannot be read.")
        for line in filter(None, listing.split(b"\0")):
            facts, name = os.fsdecode(line).split("\t", 1)
            mode, kind, blob, size = facts.split()
            if kind != "tree":
                yield name, Entry(mode, blob, int(size) if kind == "blob" else 0)

    def _unfit_files(self, max_file_mb: float) -> Iterator[str]:
        links = []
        for name, entry in self.entries.items():
            parts = name.split("/")
            too_long = len(name) > 1000 or max(len(os.fsencode(part)) for part in parts) > 255
            if too_long or not name.isprintable() or {"", ".", "..", ".git"} & set(parts):
                yield f"{name[:200]!r}: not a usable name for a file. Rename it."
            elif entry.mode == _SUBMODULE:
                yield f"{name}: a submodule's files are not pushed. Commit them in its place."
            elif entry.size > max_file_mb * 1e6:
                size = f"{entry.size / 1e6:.1f} MB"
                yield f"{name}: {size}, and the limit is {max_file_mb:g}. Remove it with git rm."
            elif entry.mode == _LINK:
                links.append(name)
        if len(links) > 100:
            yield "the commit has over 100 links. Replace them with files."
        for name in links[:100]:
            if self._follow(name)[1:2] not in (["blob"], ["tree"]):
                yield f"{name}: a link that leads outside the commit, or nowhere. Remove it."
        if sum(entry.size for entry in self.entries.values()) > MAX_TOTAL_MB * 1e6:
            yield f"the commit's files come to over {MAX_TOTAL_MB} MB. Remove some."

    def _follow(self, name: str) -> list[str]:
        """`[ID, TYPE, SIZE]` if `name` leads to something inside the commit."""
        path = posixpath.normpath(name)
        if path.startswith(("/", "../")) or path in (".", ".."):
            return []
        asked = os.fsencode(f"{self.sha}:{path}\n")
        answer = self.repository.run("cat-file", "--batch-check", "--follow-symlinks", given=asked)
        first = answer.split("\n")[0]
        return [] if first.endswith(" missing") else first.split()
