"""Fetch the tags of teams that keep their code at a git URL of their own.

Each tag is fetched into a mirror, and pushed from there to the team's repository in the grader.
It therefore passes through the same hooks, checks and quota as any other team's tag.
"""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.text import printable, without_passwords
from evaluator.grader import status
from evaluator.grader.database import Refusal, Team
from evaluator.grader.folder import GraderFolder
from evaluator.grader.hooks import REFUSAL_FILE_VARIABLE
from evaluator.grader.repository import (
    MAX_REPOSITORY_GB,
    MAX_TOTAL_MB,
    TAG_PREFIX,
    GitError,
    Repository,
    remote_reply,
)
from evaluator.grader.team_requests import FINAL_PREFIX, REQUEST_PREFIXES
from evaluator.limits.files import measure_files, remove_folder

_PREFIXES = (TAG_PREFIX, *REQUEST_PREFIXES)
_FETCH_TIMEOUT_S = 300
_PARALLEL_FETCHES = 32
_TAGS_PER_FETCH = 20  # Checking a tag takes a second, and one team must not hold up the others.
_URL = re.compile(r"(https?|ssh|git|file)://[^\s-]\S*|[\w.]+@\w[\w.-]*:\S+")


def checked_url(url: str) -> str:
    """Return `url`, or the absolute path if it names a local repository."""
    url = url.strip()
    if url and Path(url).is_dir():
        return str(Path(url).resolve())
    if not (_URL.fullmatch(url) and url.isprintable()):
        raise InputError(
            f"{url!r} is not a git URL. Write it as https://HOST/PATH, git@HOST:PATH or a folder."
        )
    return url


class Mirrors:
    def __init__(self, folder: GraderFolder, log: Callable[[str], None]) -> None:
        self._folder, self._log = folder, log
        self._fetches: dict[int, threading.Thread] = {}
        """Each team's latest fetch. A slow host delays no other team's."""
        self._connections = threading.Semaphore(_PARALLEL_FETCHES)
        self._next_fetch_at = 0.0

    def fetch_in_background(self, every_s: float) -> None:
        """If a fetch is due, start one for each team whose last fetch has finished."""
        if time.monotonic() < self._next_fetch_at:
            return
        self._next_fetch_at = time.monotonic() + every_s
        with self._folder.transaction() as records:
            teams = [team for team in records.teams() if team.url]
        for team in teams:
            if team.id not in self._fetches or not self._fetches[team.id].is_alive():
                fetch = threading.Thread(target=self._fetch_in_turn, args=[team], daemon=True)
                fetch.start()
                self._fetches[team.id] = fetch

    def fetch_all(self) -> None:
        self.fetch_in_background(every_s=0)
        for fetch in self._fetches.values():
            fetch.join()

    def _fetch_in_turn(self, team: Team) -> None:
        try:
            with self._connections:
                self._fetch_team(team)
        except (Failure, OSError) as error:
            self._log(f"Cannot fetch the URL of {team.name}: {error}")

    def _fetch_team(self, team: Team) -> None:
        problems: list[str | None] = []
        try:
            mirror = self._update_mirror(team)
            for tag, sha in self._new_tags(team, mirror)[:_TAGS_PER_FETCH]:
                problems.append(self._push(team, mirror, tag, sha))
        except (GitError, InputError) as error:
            problems.append(without_passwords(str(error)))
        problem = printable("\n".join(filter(None, problems)))
        if problem != team.fetch_error:
            self._log(
                f"{team.name}: {problem or 'its tags are being fetched without errors again.'}"
            )
            with self._folder.transaction() as records:
                (current,) = [each for each in records.teams() if each.id == team.id]
                records.save_team(replace(current, fetch_error=problem))
                status.publish_all(self._folder, records, self._folder.settings(), [team])

    def _update_mirror(self, team: Team) -> Repository:
        mirror = Repository(self._folder.path / "mirrors" / f"{team.folder}.git", bare=True)
        if measure_files([mirror.path]).excess(MAX_REPOSITORY_GB):
            remove_folder(mirror.path)  # It keeps the objects of every tag that was ever replaced.
        self._folder.create_closed("mirrors")
        mirror.path.mkdir(exist_ok=True)
        object_format = self._folder.repository(team).run("rev-parse", "--show-object-format")
        mirror.run("init", "--bare", "--template=", f"--object-format={object_format}")
        for leftover in (*mirror.path.rglob("*.lock"), *mirror.path.glob("objects/pack/tmp_*")):
            leftover.unlink()  # Left by a fetch that was killed.
        config = ["-c", "fetch.unpackLimit=1", "-c", "fetch.fsckObjects=true"]
        refspecs = [f"+refs/tags/{prefix}*:refs/tags/{prefix}*" for prefix in _PREFIXES]
        options = ["--quiet", "--prune", "--no-tags", "--no-recurse-submodules", "--update-shallow"]
        failed, output = _run_remote_git(
            mirror, *config, "fetch", *options, "--", team.url, *refspecs
        )
        if failed:
            _, listing = (
                _run_remote_git(mirror, "ls-remote", "--tags", "--", team.url)
                if output
                else (0, "")
            )
            if found := re.search(r"(?m)^([0-9a-f]+)\t", listing):
                mirror.check_object_format(found[1])
            raise GitError(f"the tags cannot be fetched: {output or 'it took too long'}")
        return mirror

    def _new_tags(self, team: Team, mirror: Repository) -> list[tuple[str, str]]:
        """Return the (tag, object) pairs to push, in order. An empty object deletes the tag."""
        theirs, ours = _tags(mirror), _tags(self._folder.repository(team))
        # A tag whose object the mirror never had was pushed straight to the grader, so it stays.
        chosen = [tag for tag in ours if tag.startswith(FINAL_PREFIX) and tag not in theirs]
        deleted = [(tag, "") for tag in chosen if mirror.find(ours[tag])]
        changed = [(tag, sha) for tag, sha in theirs.items() if ours.get(tag) != sha]
        changed.sort(key=lambda pair: pair[0].startswith(REQUEST_PREFIXES))  # Submissions first.
        pending = {(printable(tag), sha): tag for tag, sha in deleted + changed}
        with self._folder.transaction() as records:
            for refusal in records.refusals(team):
                if pending.pop((refusal.tag, refusal.sha), None) is None:  # The tag has gone.
                    records.delete_refusal(refusal)
        return [(tag, sha) for (_, sha), tag in pending.items()]

    def _push(self, team: Team, mirror: Repository, tag: str, sha: str) -> str | None:
        """Push one tag. If it failed without being refused by the hooks, return why."""
        destination = str(self._folder.repository(team).path)
        options = "--quiet", "--force", "--no-follow-tags"
        with tempfile.TemporaryDirectory() as scratch:
            record = Path(scratch, "refusal")
            push = "push", *options, "--", destination, f"{sha}:refs/tags/{tag}"
            try:
                mirror.read(*push, stdin=b"", **{REFUSAL_FILE_VARIABLE: str(record)})
            except GitError as error:
                if not record.exists():
                    reply = remote_reply(str(error).removeprefix("git push: "))
                    return (
                        f"{tag} could not be submitted, and will be fetched again. {reply}".strip()
                    )
            message = printable(record.read_text().strip()) if record.exists() else None
        if message is not None:
            self._log(f"{team.name}: refused {printable(tag)}: {message.removeprefix(f'{tag}: ')}")
            with self._folder.transaction() as records:
                records.add_refusal(Refusal(team.id, printable(tag), sha, time.time(), message))
                status.publish_all(self._folder, records, self._folder.settings(), [team])
            return None
        self._log(f"{team.name}: fetched {'' if sha else 'the deletion of '}{printable(tag)}")
        if not sha:  # A choice that was refused may fit now.
            with self._folder.transaction() as records:
                for refusal in records.refusals(team):
                    if refusal.sha and refusal.tag.startswith(FINAL_PREFIX):
                        records.delete_refusal(refusal)
        return None


def _run_remote_git(mirror: Repository, *arguments: str) -> tuple[int, str]:
    """Run git with the account's credentials. Return its exit status and how its output begins."""
    # git stores a download as one pack, so a limit on file size bounds the download.
    limits = ["timeout", str(_FETCH_TIMEOUT_S), "prlimit", f"--fsize={2 * MAX_TOTAL_MB}000000"]
    with tempfile.TemporaryFile() as output:  # A server can send messages without end.
        status = subprocess.call(
            [*limits, *mirror.command(*arguments)],
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # With no terminal, ssh cannot wait for a password.
        )
        output.seek(0)
        return status, output.read(1000).decode(errors="replace").strip()


def _tags(repository: Repository) -> dict[str, str]:
    """Return the object of each submission's and request's tag, oldest first."""
    fields = "--format=%(refname:strip=2) %(objectname)"
    lines = repository.run("for-each-ref", "--sort=creatordate", fields, "refs/tags").split("\n")
    return dict(line.split(" ") for line in lines if line.startswith(_PREFIXES))
