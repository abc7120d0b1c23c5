"""A grader's folder, and its teams' repositories. docs/formats.md describes its files."""

import re
import shlex
import shutil
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.storage import atomic_file, claim_folder
from evaluator.grader import queue
from evaluator.grader.commit import MAX_TOTAL_MB
from evaluator.grader.queue import Queue, Team
from evaluator.grader.repository import Repository
from evaluator.grader.settings import GraderSettings, read_settings

_HERE = Path(__file__).parent

_HOOK = """\
#!/bin/sh
exec {python} -I -c {program} {home} "$0"
"""
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from evaluator.grader.hooks import main; sys.exit(main(sys.argv[2]))"
)
# ssh's forced command. Whatever path was asked for, a key reaches its own team's repository.
_SERVE = """\
#!/bin/sh
case $SSH_ORIGINAL_COMMAND in
  git-receive-pack\\ *) exec git receive-pack "$1" ;;
  git-upload-pack\\ *) exec git upload-pack "$1" ;;
esac
echo "This key is for git push and git fetch only." >&2
exit 1
"""
_GIT_CONFIG = {
    "core.hooksPath": "../../hooks",
    "receive.fsckObjects": "true",
    "receive.maxInputSize": f"{2 * MAX_TOTAL_MB}m",
    "core.fsync": "committed,reference",
}


@dataclass(frozen=True)
class GraderFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "GraderFolder":
        folder = cls(path.resolve())
        if not folder.database.is_file():
            raise InputError(f"{path}: not a grader. Make one with: procgen-kit grader init DIR")
        return folder

    @classmethod
    def create(cls, path: Path) -> "GraderFolder":
        folder = cls(path.resolve())
        claim_folder(path, "Name a new or empty folder.")
        (path / ".gitignore").write_text("*\n")
        shutil.copyfile(_HERE / "grader.yaml", folder.rules_file)
        folder.install_hooks()
        queue.create(folder.database)
        return folder

    @property
    def database(self) -> Path:
        return self.path / "queue.sqlite"

    @property
    def rules_file(self) -> Path:
        return self.path / "grader.yaml"

    @property
    def public(self) -> Path:
        return self.path / "public"

    def evaluation(self, submission: int | None, track: str) -> Path:
        return (self.path / "evaluations" / str(submission) / track).resolve()

    def cache(self, team: Team) -> Path:
        """A set-up can write to its environment, so no two teams share one."""
        return self.path / "cache" / team.folder

    def repository(self, team: Team) -> Repository:
        return Repository(self.path / "teams" / f"{team.folder}.git", bare=True)

    def settings(self) -> GraderSettings:
        return read_settings(self.rules_file)

    def transaction(self) -> AbstractContextManager[Queue]:
        return queue.transaction(self.database)

    def install_hooks(self) -> None:
        """Point the hooks at this Python, and at this copy of the evaluator."""
        words = {"python": sys.executable, "program": _PROGRAM, "home": str(_HERE.parents[1])}
        hook = _HOOK.format_map({key: shlex.quote(word) for key, word in words.items()})
        (self.path / "hooks").mkdir(exist_ok=True)
        for name, script in {"pre-receive": hook, "post-receive": hook, "serve": _SERVE}.items():
            with atomic_file(self.path / "hooks" / name) as file:
                file.write(script.encode())
                Path(file.name).chmod(0o755)  # Before it appears: git skips one that cannot run.

    def add_team(self, records: Queue, name: str) -> Team:
        name, teams = name.strip(), records.teams()
        if not (0 < len(name) <= 64 and name.isprintable()):
            raise InputError(f"{name!r} cannot name a team. Use 1 to 64 printable characters.")
        if name.casefold() in (team.name.casefold() for team in teams):
            raise InputError(f"there is a team named {name!r} already. Choose another name.")
        plain = "-".join(re.findall(r"[a-z0-9]+", name.lower())) or "team"
        taken = {team.folder for team in teams}
        numbered = (f"{plain}-{number}" for number in range(2, len(teams) + 3))
        team = records.add_team(name, next(f for f in (plain, *numbered) if f not in taken))
        repository = self.repository(team)
        repository.path.mkdir(parents=True, exist_ok=True)
        repository.run("init", "--bare", "--template=", "--initial-branch=main")
        for key, value in _GIT_CONFIG.items():
            repository.run("config", key, value)
        return team

    def authorized_key(self, team: Team, key: str) -> str:
        """A line for `~/.ssh/authorized_keys` that lets `key` reach nothing but this team's git."""
        command = shlex.join(map(str, (self.path / "hooks/serve", self.repository(team).path)))
        escaped = command.replace('"', '\\"')
        return f'restrict,command="{escaped}" {key}'


def team_named(records: Queue, name: str) -> Team:
    teams = records.teams()
    known = {team.folder: team for team in teams} | {team.name.casefold(): team for team in teams}
    if team := known.get(name.strip().casefold()):
        return team
    raise InputError(f"no team named {name!r}. {suggestion(name, (team.name for team in teams))}")
