"""Host a grader: teams push tags to it, and it judges them and writes a leaderboard.

examples:
  procgen-kit grader init ~/grader
  procgen-kit grader add-team ~/grader "Deep Divers"
  procgen-kit grader add-key ~/grader "Deep Divers" divers.pub >> ~/.ssh/authorized_keys
  procgen-kit grader run ~/grader
  procgen-kit grader retry ~/grader "Deep Divers" submission-wider-net
"""

import argparse
import getpass
import re
import shlex
import socket
import sys
import time
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.grader import overruling, status
from evaluator.grader.folder import GraderFolder, team_named
from evaluator.grader.quota import format_time
from evaluator.grader.worker import Worker
from procgen_kit.cli import arguments
from procgen_kit.cli.display import print_report
from procgen_kit.reports.submissions import queue_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    made = {}
    for name, action in {
        "init": _init,
        "add-team": _add_team,
        "add-key": _add_key,
        "run": _run,
        "list": _list,
        "retry": _retry,
        "disqualify": _disqualify,
    }.items():
        text = action.__doc__
        made[name] = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        made[name].add_argument("dir", type=Path, metavar="DIR", help="the grader's folder")
        made[name].set_defaults(action=action)

    made["add-team"].add_argument("team", metavar="NAME")
    made["add-key"].add_argument("team", metavar="TEAM")
    made["add-key"].add_argument("key", type=Path, metavar="FILE", help="a public ssh key")
    made["run"].add_argument("--once", action="store_true", help="exit when the queue is empty")
    made["run"].add_argument("--jobs", type=arguments.positive, metavar="N", help="games at once")
    made["run"].add_argument(
        "--trust-submissions", action="store_true", help="go on where they cannot be isolated"
    )
    made["retry"].add_argument("team", nargs="?", metavar="TEAM")
    made["retry"].add_argument("tag", nargs="?", metavar="TAG")
    made["retry"].add_argument(
        "--failed", action="store_true", help="also all those whose set-up failed"
    )
    made["disqualify"].add_argument("team", metavar="TEAM")
    made["disqualify"].add_argument("tag", metavar="TAG")
    made["disqualify"].add_argument("-m", "--message", default="", help="why, for the team")
    made["disqualify"].add_argument("--undo", action="store_true", help="rank it again")


def run(options: argparse.Namespace) -> int:
    options.action(options)
    return 0


def _init(options: argparse.Namespace) -> None:
    """Make a grader in a new or empty folder."""
    folder = GraderFolder.create(options.dir)
    place = shlex.quote(str(options.dir))
    print(f"Made a grader. Its rules are in {folder.rules_file}. Next:")
    print(f"  ./run.sh grader add-team {place} NAME\n  ./run.sh grader run {place}")


def _add_team(options: argparse.Namespace) -> None:
    """Make a team's repository, and print its remote."""
    folder = GraderFolder.open(options.dir)
    settings = folder.settings()
    with folder.transaction() as records:
        team = folder.add_team(records, options.team)
        status.publish(repository := folder.repository(team), records, team, settings)
    print(f"Added {team.name}. Its remote, for `git remote add grader`, is:", file=sys.stderr)
    print(repository.path, flush=True)
    address = f"{getpass.getuser()}@{socket.gethostname()}:{repository.path.name}"
    print(f"Over ssh, once `grader add-key` has let a key in: {address}", file=sys.stderr)


def _add_key(options: argparse.Namespace) -> None:
    """Print the line for ~/.ssh/authorized_keys that confines a key to a team's repository."""
    folder = GraderFolder.open(options.dir)
    try:
        text = options.key.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{options.key}: {error.strerror}. Check the path.") from None
    if not (key := re.fullmatch(r"\s*((?:ssh|ecdsa|sk)-[\w@.-]+ [\w+/=]+)( .*)?\s*", text)):
        raise InputError(f"{options.key}: not one public ssh key. Name a file like id_ed25519.pub.")
    with folder.transaction() as records:
        print(folder.authorized_key(team_named(records, options.team), key[1]))


def _run(options: argparse.Namespace) -> None:
    """Judge the queue's submissions, and wait for more."""

    def say(line: str) -> None:
        print(f"{format_time(time.time())}  {line}", flush=True)

    folder = GraderFolder.open(options.dir)
    Worker(folder, options.trust_submissions, options.jobs, say).work(until_empty=options.once)


def _list(options: argparse.Namespace) -> None:
    """Show every team, and every submission with its state."""
    folder = GraderFolder.open(options.dir)
    with folder.transaction() as records:
        teams, submissions = records.teams(), records.submissions()
    print_report(queue_report(folder, teams, submissions))
    folder.settings()  # A slip there has the hooks refuse every tag.


def _retry(options: argparse.Namespace) -> None:
    """Requeue a team's failed tag; or with no tag, those that the grader itself failed."""
    folder = GraderFolder.open(options.dir)
    requeued = overruling.retry(folder, options.team, options.tag, options.failed)
    print("\n".join(f"Requeued: {each}" for each in requeued) or "The grader has failed none.")


def _disqualify(options: argparse.Namespace) -> None:
    """Take a scored submission off the leaderboard."""
    folder = GraderFolder.open(options.dir)
    name = overruling.disqualify(folder, options.team, options.tag, options.message, options.undo)
    print(f"{'Ranked again' if options.undo else 'Disqualified'}: {name}")
