"""Run git commands, and read commits with git plumbing, never running a repository's code."""

import io
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.parser import MAX_BYTES, parse_json, parse_yaml
from evaluator.documents.text import is_printable
from evaluator.grader.unported import unported_problems, unused_set_up
from evaluator.judging.snapshot import MAX_SOURCE_DEPTH, OUTSIDE_DATA_MARKERS
from evaluator.rules.manifest import MANIFEST, Manifest, manifest_in

TAG_PREFIX = "submission-"
# Limits a commit's file list: a few kilobytes of nested git trees can list billions of files.
MAX_LISTING_BYTES = 2_000_000
MAX_TOTAL_MB = 500
MAX_REPOSITORY_GB = 10

_EXECUTABLE, _LINK, _SUBMODULE = "100755", "120000", "160000"
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(.*\n)*oid ")
_MAX_POINTER_BYTES = 1024
_MAX_LINKS_FOLLOWED, _MAX_LINK_BYTES = 40, 4096  # Linux's limits.


class GitError(Failure):
    """A git command failed. The message includes git's error output."""


@dataclass(frozen=True)
class Repository:
    path: Path
    bare: bool = False

    def command(self, *arguments: str) -> list[str]:
        # With replace refs, a team could have one commit validated and a different one judged.
        path_flag = "--git-dir" if self.bare else "-C"
        return ["git", "--no-replace-objects", path_flag, str(self.path), *arguments]

    def read(self, *arguments: str, stdin: bytes = b"", **variables: str) -> bytes:
        # The account's own preferences, such as push.followTags, must not reach a grader's work.
        variables = (
            os.environ | variables | ({"GIT_CONFIG_GLOBAL": os.devnull} if self.bare else {})
        )
        try:
            command = self.command(*arguments)
            process = subprocess.run(command, input=stdin, capture_output=True, env=variables)
        except FileNotFoundError:
            raise Failure("git is not installed. Run: sudo apt-get install git") from None
        if process.returncode:
            raise GitError(f"git {arguments[0]}: {process.stderr.decode(errors='replace').strip()}")
        return process.stdout

    def run(self, *arguments: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.read(*arguments, stdin=stdin)).removesuffix("\n")

    def check_object_format(self, remote_id: str) -> None:
        """Refuse a remote that uses another hash function, given the id of any object there."""
        theirs = "sha256" if len(remote_id) == 64 else "sha1"
        if (ours := self.run("rev-parse", "--show-object-format")) != theirs:
            grader, team = (ours, theirs) if self.bare else (theirs, ours)
            raise InputError(
                f"the team's repository names its objects by {team}, and the grader's by {grader}, "
                "so git cannot copy between them. The organiser can add the team anew "
                f"{'with' if team == 'sha256' else 'without'} `grader add-team --sha256`. Or "
                "convert the team's repository, and add its remote again in ../new:\n"
                f"  git init --object-format={grader} -b $(git branch --show-current) ../new && "
                "git fast-export --all | git -C ../new fast-import && git -C ../new reset --hard"
            )

    def find(self, name: str) -> str | None:
        """Return the id of the git object called `name`, or None if it does not exist."""
        (line,) = self.describe(name)
        return None if line.endswith(" missing") else line.split()[0]

    def describe(self, *names: str) -> list[str]:
        """Return one line for each name: `ID TYPE SIZE` or `NAME missing`."""
        stdin = b"".join(os.fsencode(name) + b"\n" for name in names)
        return self.run("cat-file", "--batch-check", stdin=stdin).split("\n")


def submission_tag(name: str) -> str:
    """Return the tag of the submission `name`, which may be given with or without the prefix."""
    return TAG_PREFIX + name.removeprefix(TAG_PREFIX)


def remote_reply(push_output: str) -> str:
    """Return what the remote's hooks printed, given the error output of `git push`."""
    return "\n".join(re.findall(r"^remote: (.*?) *$", push_output, re.MULTILINE))


class TreeEntry(NamedTuple):
    mode: str
    blob: str
    size: int


class Commit:
    """A submitted commit. The hooks and `procgen-kit submit` both validate it with `check`."""

    def __init__(self, repository: Repository, sha: str) -> None:
        self.repository, self.sha = repository, sha
        self.entries = dict(self._list_entries())
        self._link_targets: dict[TreeEntry, str] = {}
        self._folders = {""} | {str(p) for name in self.entries for p in Path(name).parents[:-1]}
        markers = (Path(name) for name in self.entries if name.endswith(OUTSIDE_DATA_MARKERS))
        marked = (path for path in markers if path.name in OUTSIDE_DATA_MARKERS)
        self._left_out = tuple({f"{marker.parent}/" for marker in marked})
        """The folders of pretrained weights and datasets, which are not judged."""

    def check(self, max_file_mb: float) -> Manifest:
        """Return the manifest, or raise `InputError` listing why the commit cannot be judged."""
        if problems := list(self._file_problems(max_file_mb)):
            raise InputError("\n".join(problems[:20]))
        self.check_ported()
        if (script := self.read("run.sh")) is None:
            raise InputError("run.sh: not found in the repository's root folder. Commit it there.")
        if b"\r\n" in script:
            raise InputError("run.sh: has Windows line endings. Commit it with LF.")
        manifest = self.manifest()
        if "procgen_kit/__init__.py" in self.entries:  # Only the kit's agents have an experiment.
            for path in manifest.tracks_by_experiment():
                if (experiment := self.read(path)) is None:
                    raise InputError(
                        f"{MANIFEST}: experiment is {path!r}, which is not in the commit. "
                        "Commit it, or name another file."
                    )
                parse_yaml(experiment, path)
        return manifest

    def check_ported(self) -> None:
        if problems := list(unported_problems(self.read)):
            raise InputError("\n".join([*problems, *self.notes()]))

    def notes(self) -> list[str]:
        return list(unused_set_up(self.entries, self.read))

    def manifest(self) -> Manifest:
        text = self.read(MANIFEST)
        return Manifest() if text is None else manifest_in(parse_json(text, MANIFEST))

    def read(self, name: str) -> bytes | None:
        """Return a small file's content, following symlinks, or None if it does not exist."""
        if not is_printable(name):
            return None
        entry = self.entries.get(target := self._resolve(name) or "")
        if not entry or entry.mode == _SUBMODULE:
            return None
        if any(path.startswith(self._left_out) for path in (os.path.normpath(name), target)):
            raise InputError(
                f"{name}: is in, or links into, a folder that the judge leaves out because it is "
                f"marked {' or '.join(OUTSIDE_DATA_MARKERS)}. Move it."
            )
        if entry.size > MAX_BYTES:
            raise InputError(f"{name}: larger than {MAX_BYTES:,} bytes. Is it the right file?")
        return self.repository.read("cat-file", "blob", entry.blob)

    def export(self, folder: Path) -> list[Path]:
        """Write a validated commit's judged files. (`git archive` would apply .gitattributes.)"""
        judged = {n: e for n, e in self.entries.items() if not n.startswith(self._left_out)}
        pipe, command = subprocess.PIPE, self.repository.command("cat-file", "--batch")
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as git:
            assert git.stdin and git.stdout
            # Create symlinks last, so that no file is written through a symlink.
            for name, entry in sorted(judged.items(), key=lambda e: e[1].mode == _LINK):
                git.stdin.write(f"{entry.blob}\n".encode())
                git.stdin.flush()
                if b" blob " not in git.stdout.readline():
                    raise GitError(f"{self.repository.path}: the content of {name} is missing.")
                content, path = git.stdout.read(entry.size + 1)[:-1], folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if entry.mode == _LINK:
                    # Link straight to the target, since a link on the way may be left out.
                    path.symlink_to(
                        os.path.relpath(f"/{self._resolve(name)}", Path("/", name).parent)
                    )
                else:
                    path.write_bytes(content)
                    path.chmod(0o755 if entry.mode == _EXECUTABLE else 0o644)
        return sorted(map(Path, judged))

    def _list_entries(self) -> Iterator[tuple[str, TreeEntry]]:
        command = self.repository.command("ls-tree", "-rtlz", "--full-tree", self.sha)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as git:
            assert git.stdout
            listing = git.stdout.read(MAX_LISTING_BYTES + 1)
            if len(listing) > MAX_LISTING_BYTES:
                git.kill()
                raise InputError("the commit has too many files. The limit is about 15,000.")
        if git.returncode:
            raise GitError(f"{self.repository.path}: the commit {self.sha} cannot be read.")
        for line in filter(None, listing.split(b"\0")):
            metadata, name = os.fsdecode(line).split("\t", 1)
            mode, kind, blob, size = metadata.split()
            if name.count("/") > MAX_SOURCE_DEPTH:
                raise InputError(
                    f"{name[:100]!r}...: is over {MAX_SOURCE_DEPTH} folders deep. Move it up."
                )
            if kind != "tree":
                yield name, TreeEntry(mode, blob, int(size) if kind == "blob" else 0)

    def _file_problems(self, max_file_mb: float) -> Iterator[str]:
        links = []
        for name, entry in self.entries.items():
            parts = name.split("/")
            sizes = [len(os.fsencode(part)) + 1 for part in parts]
            too_long = sum(sizes) > 1001 or max(sizes) > 256
            if too_long or not is_printable(name) or {"", ".", "..", ".git"} & set(parts):
                yield f"{name[:200]!r}: not a usable file name. Rename it."
            elif entry.mode == _SUBMODULE:
                yield f"{name}: git does not push a submodule's files. Commit the files directly."
            elif entry.size > max_file_mb * 1e6:
                limit = f"{max_file_mb:g} MB ({max_file_mb * 1e6:,.0f} bytes)"
                yield f"{name}: {entry.size:,} bytes, over the limit of {limit}. Use git rm."
            elif entry.mode == _LINK:
                links.append(name)
        for name in self._lfs_pointers():
            yield (
                f"{name}: is a Git LFS pointer, and the grader never gets the file's content. Run "
                f"`git lfs untrack` for it and `git add --renormalize .`, then commit."
            )
        if len(links) > 100:
            yield "the commit has over 100 symlinks. Replace them with files."
        for name in links[:100]:
            if self._resolve(name) is None:
                yield f"{name}: a symlink that is broken or points outside the commit. Remove it."
        if sum(entry.size for entry in self.entries.values()) > MAX_TOTAL_MB * 1e6:
            yield f"the commit's files total more than {MAX_TOTAL_MB} MB. Remove some."

    def _lfs_pointers(self) -> Iterator[str]:
        small = {name: e for name, e in self.entries.items() if 100 < e.size < _MAX_POINTER_BYTES}
        ids = "".join(f"{entry.blob}\n" for entry in small.values()).encode()
        contents = io.BytesIO(self.repository.read("cat-file", "--batch", stdin=ids))
        for name, entry in small.items():
            contents.readline()
            if _LFS_POINTER.match(contents.read(entry.size + 1)):
                yield name

    def _resolve(self, name: str) -> str | None:
        """Return the file or folder to which `name` leads ("" for the root), if in the commit.

        git's own `--follow-symlinks` takes any target with a `.` in its path to be dangling.
        """
        resolved: list[str] = []
        pending, links = name.split("/"), 0
        while pending and not name.startswith("/") and links <= _MAX_LINKS_FOLLOWED:
            if "/".join(resolved) not in self._folders:
                return None
            part = pending.pop(0)
            entry = self.entries.get("/".join([*resolved, part]))
            if entry and entry.mode == _LINK:
                name = self._link_target(entry)
                pending, links = name.split("/") + pending, links + 1
            elif part == "..":
                if not resolved:
                    return None
                resolved.pop()
            elif part not in ("", "."):
                resolved.append(part)
        path = "/".join(resolved)
        return path if not pending and (path in self.entries or path in self._folders) else None

    def _link_target(self, link: TreeEntry) -> str:
        if not 0 < link.size < _MAX_LINK_BYTES:
            return "/"  # No such link can be created, so treat it as leading outside.
        if link not in self._link_targets:
            target = self.repository.read("cat-file", "blob", link.blob)
            self._link_targets[link] = os.fsdecode(target)
        return self._link_targets[link]
