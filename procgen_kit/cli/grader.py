"""Host a grader, which judges the git tags that teams push and writes a leaderboard.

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
import signal
import socket
import sys
import time
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.grader import overrides, status
from evaluator.grader.folder import GraderFolder, team_named
from evaluator.grader.status import format_time
from evaluator.grader.worker import Worker
from procgen_kit.cli import arguments
from procgen_kit.cli.display import print_report
from procgen_kit.reports.submissions import queue_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    parsers = {}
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
        parsers[name] = actions.add_parser(name, help=text, description=text, allow_abbrev=False)
        parsers[name].add_argument("dir", type=Path, metavar="DIR", help="the grader's folder")
        parsers[name].set_defaults(action=action)

    parsers["add-team"].add_argument("team", metavar="NAME")
    parsers["add-key"].add_argument("team", metavar="TEAM")
    parsers["add-key"].add_argument("key", type=Path, metavar="FILE", help="a public ssh key")
    add = parsers["run"].add_argument
    add("--once", action="store_true", help="exit when the queue is empty")
    add("--jobs", type=arguments.positive, metavar="N", help="number of runs to judge in parallel")
    add("--trust-submissions", action="store_true", help="run even if no sandbox is available")
    add = parsers["retry"].add_argument
    add("team", nargs="?", metavar="TEAM")
    add("tag", nargs="?", metavar="TAG")
    add("--failed", action="store_true", help="also requeue submissions whose setup failed")
    add = parsers["disqualify"].add_argument
    add("team", metavar="TEAM")
    add("tag", metavar="TAG")
    add("-m", "--message", default="", help="the reason, which is shown to the team")
    add("--undo", action="store_true", help="put the submission back on the leaderboard")


def run(options: argparse.Namespace) -> int:
    options.action(options)
    return 0


def _init(options: argparse.Namespace) -> None:
    """Create a grader in a new or empty folder."""
    folder = GraderFolder.create(options.dir)
    path = shlex.quote(str(options.dir))
    print(f"Created a grader. Its settings are in {folder.rules_file}. Next:")
    print(f"  ./run.sh grader add-team {path} NAME\n  ./run.sh grader run {path}")


def _add_team(options: argparse.Namespace) -> None:
    """Create a team's git repository, and print its path for use as a remote."""
    folder = GraderFolder.open(options.dir)
    settings = folder.settings()
    with folder.transaction() as records:
        team = folder.add_team(records, options.team)
        status.publish(repository := folder.repository(team), records, team, settings)
    print(f"Added {team.name}. Its remote, for `git remote add grader`, is:", file=sys.stderr)
    print(repository.path, flush=True)
    address = f"{getpass.getuser()}@{socket.gethostname()}:{repository.path.name}"
    print(f"Over ssh, after adding a key with `grader add-key`: {address}", file=sys.stderr)


def _add_key(options: argparse.Namespace) -> None:
    """Print an ~/.ssh/authorized_keys line that restricts a key to one team's repository."""
    folder = GraderFolder.open(options.dir)
    try:
        text = options.key.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{options.key}: {error.strerror}. Check the path.") from None
    if not (key := re.fullmatch(r"\s*((?:ssh|ecdsa|sk)-[\w@.-]+ [\w+/=]+)( .*)?\s*", text)):
        raise InputError(f"{options.key}: expected one public ssh key, such as id_ed25519.pub.")
    with folder.transaction() as records:
        print(folder.authorized_key(team_named(records, options.team), key[1]))


def _run(options: argparse.Namespace) -> None:
    """Judge the queued submissions, then wait for new ones."""

    def log(line: str) -> None:
        print(f"{format_time(time.time())}  {line}", flush=True)

    signal.signal(signal.SIGHUP, lambda *_: None)  # A closed terminal cancels no evaluation.
    folder = GraderFolder.open(options.dir)
    Worker(folder, options.trust_submissions, options.jobs, log).work(until_empty=options.once)


def _list(options: argparse.Namespace) -> None:
    """Show every team, and every submission with its state."""
    folder = GraderFolder.open(options.dir)
    with folder.transaction() as records:
        teams, submissions = records.teams(), records.submissions()
    print_report(queue_report(folder, teams, submissions))
    folder.settings()  # Report any error in grader.yaml, since it makes the hooks refuse all tags.


def _retry(options: argparse.Namespace) -> None:
    """Requeue a failed submission or, with no TAG, every submission that hit a grader error."""
    folder = GraderFolder.open(options.dir)
    requeued = overrides.retry(folder, options.team, options.tag, options.failed)
    print("\n".join(f"Requeued: {name}" for name in requeued) or "Nothing to retry.")


def _disqualify(options: argparse.Namespace) -> None:
    """Take a scored submission off the leaderboard, or put it back with --undo."""
    folder = GraderFolder.open(options.dir)
    name = overrides.disqualify(folder, options.team, options.tag, options.message, options.undo)
    print(f"{'Reinstated' if options.undo else 'Disqualified'}: {name}")
