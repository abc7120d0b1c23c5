"""A git repository, through git's plumbing. Nothing that it holds is ever run."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from evaluator.documents.errors import Failure

TAG_PREFIX = "submission-"


class GitError(Failure):
    """git failed. The message holds its own words."""


@dataclass(frozen=True)
class Repository:
    path: Path
    bare: bool = False

    def command(self, *arguments: str) -> list[str]:
        # A replace ref would have one commit checked, and another judged.
        where = "--git-dir" if self.bare else "-C"
        return ["git", "--no-replace-objects", where, str(self.path), *arguments]

    def read(self, *arguments: str, given: bytes = b"") -> bytes:
        try:
            done = subprocess.run(self.command(*arguments), input=given, capture_output=True)
        except FileNotFoundError:
            raise Failure("git is not installed. Run: sudo apt-get install git") from None
        if done.returncode:
            raise GitError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def run(self, *arguments: str, given: bytes = b"") -> str:
        return os.fsdecode(self.read(*arguments, given=given)).removesuffix("\n")

    def find(self, name: str) -> str | None:
        """The id of the object called `name`, if there is one."""
        (line,) = self.describe(name)
        return None if line.endswith(" missing") else line.split()[0]

    def describe(self, *names: str) -> list[str]:
        """For each of `names`, `ID TYPE SIZE` or `NAME missing`."""
        given = b"".join(os.fsencode(name) + b"\n" for name in names)
        return self.run("cat-file", "--batch-check", given=given).split("\n")
