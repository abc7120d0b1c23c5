"""The git remote that submissions are pushed to."""

import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure, InputError, suggestion
from evaluator.grader import status
from evaluator.grader.repository import (
    TAG_PREFIX,
    GitError,
    Repository,
    remote_reply,
    submission_tag,
)
from evaluator.grader.status import Quota
from evaluator.grader.team_requests import FINAL_PREFIX

_DEFAULT_REMOTES = ("grader", "origin")


def repository_at(folder: Path) -> Repository:
    repository = Repository(folder)
    try:
        root = repository.run("rev-parse", "--show-toplevel")
    except GitError as error:
        raise InputError(f"{error}\n{folder}: must be a git repository. Run git init.") from None
    if not folder.samefile(root):
        raise InputError(
            f"{folder}: is inside the repository {root}, but a submission must be the root of a "
            "repository. Run git init in the submission's folder."
        )
    return repository


class Remote:
    def __init__(self, repository: Repository, name: str | None) -> None:
        names = repository.run("remote").split()
        if name and name not in names:
            raise InputError(f"--remote: no remote named {name!r}. {suggestion(name, names)}")
        explicit = name is not None
        if not (name := name or next((n for n in _DEFAULT_REMOTES if n in names), None)):
            raise InputError(
                "no remote named grader or origin. Name one with --remote, or add the one that "
                "your organiser gave you: git remote add grader ADDRESS"
            )
        self.repository, self.name = repository, name
        self.status: dict[str, Any] | None = status.fetch(repository, name)
        """The team's status, or None if the remote is not a procgen-kit grader."""
        if not (self.status or explicit):  # Pushing to a public remote would publish the code.
            raise InputError(
                f"{name} is not a procgen-kit grader. Add the remote that your organiser gave you "
                f"(git remote add grader ADDRESS), or add --remote {name} to push there anyway."
            )

    def problems(self, tag: str, commit: str) -> Iterator[str]:
        submitted = self._submitted_tags()
        if tag in submitted:
            yield f"{tag}: was submitted already. Choose another name.{self._undo_advice(tag)}"
        elif self.repository.find(f"refs/tags/{tag}"):
            yield f"{tag}: this tag already exists locally. Choose another name, or delete the tag."
        if self.status:  # A commit may be resubmitted in a new round, or after a grader error.
            charged = [s for s in self.status["submissions"] if s["charged"]]
            this_round = [s for s in charged if s["round"] == self.status["round"]]
            submitted = {s["tag"]: s["commit"] for s in this_round}
            if closed := status.why_closed(self.status, time.time()):
                yield f"{tag}: cannot be submitted now. {closed}"
            elif not (quota := Quota(**self.status["quota"])).left(time.time()):
                yield f"{tag}: over the quota. {quota.describe(time.time())}"
        for earlier in (name for name, sha in submitted.items() if sha == commit):
            advice = "" if earlier == tag else self._undo_advice(earlier)
            yield f"this commit was submitted as {earlier} already. Commit a change first.{advice}"

    def _undo_advice(self, tag: str) -> str:
        """On the team's own repository, a tag stays even if the grader has refused it."""
        name, remote = shlex.quote(tag), shlex.quote(self.name)
        delete = f"git tag -d {name}; git push {remote} --delete {name}"
        return "" if self.status else f" If the grader refused it, delete it first: {delete}"

    def submit(self, tag: str, commit: str, message: str) -> None:
        """Create the tag and push it. The local tag is deleted if the push fails."""
        self.repository.run("tag", "--annotate", f"--message={message}", "--", tag, commit)
        push = ("push", "--no-follow-tags", "--", self.name, f"refs/tags/{tag}")
        pushed = False
        try:
            pushed = subprocess.run(self.repository.command(*push)).returncode == 0
        finally:
            if not pushed:
                self.repository.run("tag", "--delete", "--", tag)
        if not pushed:
            raise Failure(f"The push to {self.name} failed: see git's output. No tag was kept.")

    def submitted_tag(self, name: str) -> str:
        tag, tags = submission_tag(name), self._submitted_tags()
        if tag not in tags:
            raise InputError(f"{self.name} has no tag {tag!r}. {suggestion(tag, tags)}")
        return tag

    def chosen_tags(self, beside: list[str]) -> list[str]:
        """Return the tags chosen for the final, in the round of `beside` or the current one."""
        if not self.status:
            return [t.removeprefix(FINAL_PREFIX) for t in self._submitted_tags(FINAL_PREFIX)]
        entries = self.status["submissions"]
        rounds = {s["round"] for s in entries if s["tag"] in beside} or {self.status["round"]}
        return [s["tag"] for s in entries if s["chosen"] and s["round"] in rounds]

    def request(self, create: Sequence[str], delete: Sequence[str] = ()) -> None:
        """Create and delete the tags that cancel or choose submissions. The grader replies."""
        # Only a tag's name matters. A new, empty commit publishes no code, and is never up to date.
        tree = self.repository.run("hash-object", "-w", "-t", "tree", "--stdin")
        commit = self.repository.run("commit-tree", tree, "-m", f"A request at {time.time()}")
        refspecs = [f"+{commit}:refs/tags/{tag}" for tag in create]
        refspecs += [f":refs/tags/{tag}" for tag in delete]
        push = ("push", "--quiet", "--porcelain", "--no-follow-tags", "--", self.name, *refspecs)
        pushing = subprocess.run(self.repository.command(*push), capture_output=True)
        output = pushing.stderr.decode(errors="replace").strip()
        reply = remote_reply(output)
        if pushing.returncode:
            # `--porcelain` begins the line of each ref that the remote rejected with this flag.
            rejected = any(line.startswith(b"!\t") for line in pushing.stdout.splitlines())
            raise Failure(reply if rejected and reply else f"The push failed.\n{output}")
        if reply:
            print(reply)
        if not self.status:
            print(f"Pushed. It takes effect when a grader fetches from {self.name}.")

    def _submitted_tags(self, prefix: str = "") -> dict[str, str]:
        """Map each tag to its commit. git lists an annotated tag twice, with the commit last."""
        pattern = f"refs/tags/{prefix}{TAG_PREFIX}*"
        output = self.repository.run("ls-remote", "--", self.name, pattern)
        pairs = (line.split("\t") for line in output.split("\n") if line)
        return {ref.removeprefix("refs/tags/").removesuffix("^{}"): sha for sha, ref in pairs}
