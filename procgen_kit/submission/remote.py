"""The git remote that submissions go to."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError, suggestion
from evaluator.grader import status
from evaluator.grader.quota import Quota
from evaluator.grader.repository import TAG_PREFIX, GitError, Repository

_USUAL = ("grader", "origin")


def repository_at(folder: Path) -> Repository:
    repository = Repository(folder)
    try:
        top = repository.run("rev-parse", "--show-toplevel")
    except GitError as error:
        raise InputError(f"{error}\n{folder}: should be a git repository. See git init.") from None
    if not folder.samefile(top):
        raise InputError(
            f"{folder}: lies inside the repository {top}, and a submission must be a whole one. "
            "Run git init in it."
        )
    return repository


class Remote:
    def __init__(self, repository: Repository, name: str | None) -> None:
        names = repository.run("remote").split()
        if name and name not in names:
            raise InputError(f"--remote: no remote named {name!r}. {suggestion(name, names)}")
        named = name is not None
        if not (name := name or next((usual for usual in _USUAL if usual in names), None)):
            raise InputError(
                "no remote named grader or origin. Name one with --remote, or add the one that "
                "your organiser gave you: git remote add grader ADDRESS"
            )
        self.repository, self.name = repository, name
        self.status: dict[str, Any] | None = status.fetch(repository, name)
        """None if it is not one of this kit's graders."""
        if not (self.status or named):  # It may be a public copy, and a tag takes its commit there.
            raise InputError(
                f"{name} is not a procgen-kit grader. Add the remote that your organiser gave you "
                f"(git remote add grader ADDRESS), or if you do mean it, add --remote {name}."
            )

    def objections(self, tag: str, commit: str) -> Iterator[str]:
        submitted = self._tags()
        if tag in submitted:
            yield f"{tag}: was submitted already. Choose another name."
        elif self.repository.find(f"refs/tags/{tag}"):
            yield f"{tag}: you have that tag, unpushed. Choose another name, or delete it first."
        if self.status:  # A grader takes a commit again in a new round, or after its own fault.
            counted = [each for each in self.status["submissions"] if each["charged"]]
            submitted = {
                s["tag"]: s["commit"] for s in counted if s["round"] == self.status["round"]
            }
            if not (quota := Quota(**self.status["quota"])).left(time.time()):
                yield f"{tag}: over the quota. {quota.describe(time.time())}"
        for earlier in (name for name, sha in submitted.items() if sha == commit):
            yield f"this commit was submitted as {earlier}, and is judged once. Commit a change."

    def submit(self, tag: str, commit: str, message: str) -> None:
        """Make the tag and push it. It is kept only if the push succeeds."""
        self.repository.run("tag", "--annotate", f"--message={message}", "--", tag, commit)
        push, pushed = ("push", "--no-follow-tags", "--", self.name, f"refs/tags/{tag}"), False
        try:
            pushed = subprocess.run(self.repository.command(*push)).returncode == 0
        finally:
            if not pushed:
                self.repository.run("tag", "--delete", "--", tag)
        if not pushed:
            raise Failure(f"The push to {self.name} failed, as git says above. No tag was kept.")

    def _tags(self) -> dict[str, str]:
        """The commit of each. git lists an annotated tag twice, the second time with its commit."""
        listed = self.repository.run("ls-remote", "--", self.name, f"refs/tags/{TAG_PREFIX}*")
        pairs = (line.split("\t") for line in listed.split("\n") if line)
        return {ref.removeprefix("refs/tags/").removesuffix("^{}"): sha for sha, ref in pairs}
