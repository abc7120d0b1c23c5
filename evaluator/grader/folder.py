"""A grader's folder: its settings, database, hooks and team repositories. See docs/formats.md."""

import os
import re
import shlex
import shutil
import stat
import sys
import unicodedata
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.storage import atomic_file, claim_folder
from evaluator.documents.text import fold_name, is_printable
from evaluator.grader import database
from evaluator.grader.database import Database, Final, Publish, State, Team
from evaluator.grader.repository import MAX_TOTAL_MB, Repository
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
# The ssh forced command. It serves only the key's own team, whatever path the client requests.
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
    "receive.shallowUpdate": "true",  # Only a tag's own commit is judged, so no history is needed.
    "core.fsync": "committed,reference",
}


@dataclass(frozen=True)
class GraderFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "GraderFolder":
        folder = cls(path.resolve())
        if not folder.database.is_file():
            raise InputError(f"{path}: not a grader. Create one with: procgen-kit grader init DIR")
        folder.protect()
        return folder

    @classmethod
    def create(cls, path: Path) -> "GraderFolder":
        folder = cls(path.resolve())
        if folder.database.exists():
            raise InputError(f"{path}: is a grader already. Name a new or empty folder.")
        claim_folder(path, "Name a new or empty folder.")
        (path / ".gitignore").write_text("*\n")
        shutil.copyfile(_HERE / "grader.yaml", folder.rules_file)
        folder.install_hooks()
        database.create(folder.database)
        folder.protect()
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

    def team_page(self, team: Team) -> Path:
        """The folder of the team's own pages. They show its logs, so they are outside `public`."""
        return self.path / "team-pages" / team.page_token

    def final_board(self, final: Final) -> Path:
        if final.released:
            return self.public / f"round-{final.round}" / "final"
        return self.path / "finals" / f"round-{final.round}"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations"

    def evaluation(self, submission: int | None, track: str) -> Path:
        return (self.evaluations / str(submission) / track).resolve()

    def cache(self, team: Team) -> Path:
        """The team's own virtualenv cache, so that its `run.sh --setup` cannot alter another's."""
        return self.path / "cache" / team.folder

    def repository(self, team: Team) -> Repository:
        return Repository(self.path / "teams" / f"{team.folder}.git", bare=True)

    def settings(self) -> GraderSettings:
        return read_settings(self.rules_file)

    def transaction(self, publish: Publish | None = None) -> AbstractContextManager[Database]:
        return database.transaction(self.database, publish)

    def protect(self) -> None:
        """Close all but the pages and hooks to other users. Access that a group was given stays."""
        for path in self.path.iterdir():
            if path.name == "team-pages":  # A web server may open them, given a team's token.
                _close_to_others(path, keep=stat.S_IXGRP | stat.S_IXOTH)
            elif path.name not in ("public", "hooks"):
                _close_to_others(path)

    def create_closed(self, *names: str) -> None:
        """Create these subfolders if they are missing, and close them while they are empty."""
        for name in names:
            with suppress(FileExistsError):
                (self.path / name).mkdir()
        self.protect()

    def install_hooks(self) -> None:
        """Write the hook scripts, which use this Python and this copy of `evaluator`."""
        values = {"python": sys.executable, "program": _PROGRAM, "home": str(_HERE.parents[1])}
        hook = _HOOK.format_map({key: shlex.quote(value) for key, value in values.items()})
        (self.path / "hooks").mkdir(exist_ok=True)
        for name, script in {"pre-receive": hook, "post-receive": hook, "serve": _SERVE}.items():
            with atomic_file(self.path / "hooks" / name) as file:
                file.write(script.encode())
                Path(file.name).chmod(0o755)  # Before the rename: git skips non-executable hooks.

    def save_round(self, records: Database, settings: GraderSettings) -> None:
        self.check_round(records, settings)
        records.save_contest(settings.round, settings.contest)

    def check_round(self, records: Database, settings: GraderSettings) -> None:
        """A round's rules cannot change once judging has begun."""
        path = self.rules_file
        latest = max((submission.round for submission in records.submissions()), default=0)
        if settings.round < latest:
            raise InputError(f"{path}: round is {settings.round}, which is over. Use {latest}.")
        contests = records.contests()
        ranked = records.submissions(round=settings.round, debug=False)
        begun = any(entry.tracks or entry.state is State.RUNNING for entry in ranked)
        if begun and (changed := settings.differences(contests[settings.round])):
            raise InputError(
                f"{path}: {', '.join(changed)} changed, but round {settings.round} is being judged "
                "by the old rules. Undo the change, or raise `round` to start a new round."
            )
        for name, game in settings.private_games.items():
            packages = [self.path / (game.engine or "") / part for part in ("procgen", "gym3")]
            if game.engine and not all(map(Path.is_dir, packages)):
                raise InputError(
                    f"{path}: private_games.{name}.engine is {game.engine!r}. Name a folder that "
                    "contains your `procgen` package and `gym3`."
                )

    def add_team(self, records: Database, name: str, object_format: str = "sha1") -> Team:
        name, teams = unicodedata.normalize("NFC", name.strip()), records.teams()
        if not (fold_name(name) and len(name) <= 64 and is_printable(name)):
            raise InputError(f"{name!r} is not a valid team name. Use 1-64 printable characters.")
        if fold_name(name) in (fold_name(team.name) for team in teams):
            raise InputError(f"there is a team named {name!r} already. Choose another name.")
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
        slug = "-".join(re.findall(r"[a-z0-9]+", unaccented.lower())) or "team"
        used_slugs = {team.folder for team in teams}
        numbered = (f"{slug}-{number}" for number in range(2, len(teams) + 3))
        team = records.add_team(name, next(f for f in (slug, *numbered) if f not in used_slugs))
        repository = self.repository(team)
        self.create_closed("teams", "team-pages")
        repository.path.mkdir(exist_ok=True)
        options = "--template=", "--initial-branch=main", f"--object-format={object_format}"
        repository.run("init", "--bare", *options)
        self.configure_repository(team)
        return team

    def configure_repository(self, team: Team) -> None:
        repository = self.repository(team)
        current = repository.run("config", "--local", "--list").lower().split("\n")
        for key, value in _GIT_CONFIG.items():
            if f"{key}={value}".lower() not in current:
                repository.run("config", key, value)

    def authorized_key(self, team: Team, key: str) -> str:
        """Return an `authorized_keys` line that restricts `key` to the team's repository."""
        command = shlex.join(map(str, (self.path / "hooks/serve", self.repository(team).path)))
        escaped = command.replace('"', '\\"')
        return f'restrict,command="{escaped}" {key}'


def _close_to_others(path: Path, keep: int = 0) -> None:
    """A group that can only read what everyone can read was not chosen, so it loses access too."""
    with suppress(FileNotFoundError):  # SQLite's journal comes and goes.
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):  # chmod would change its target, which may be anywhere.
            return
        if status.st_uid == os.geteuid() and status.st_mode & stat.S_IRWXO & ~keep:
            closed = stat.S_IRWXO if status.st_mode & stat.S_IWGRP else stat.S_IRWXO | stat.S_IRWXG
            path.chmod(stat.S_IMODE(status.st_mode) & ~(closed & ~keep))


def team_named(records: Database, name: str) -> Team:
    teams = records.teams()
    known = {team.folder: team for team in teams} | {fold_name(team.name): team for team in teams}
    exact = {team.name: team for team in teams}  # Release 0.1.0 allowed names that fold alike.
    if team := exact.get(name) or known.get(fold_name(name)):
        return team
    raise InputError(f"no team named {name!r}. {suggestion(name, (team.name for team in teams))}")
