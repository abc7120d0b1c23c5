"""Choose your team's entries for the round's final, in place of any earlier choice.

examples:
  procgen-kit choose wider-net longer-batches
  procgen-kit choose --none
"""

import argparse

from evaluator.documents.errors import InputError
from evaluator.grader.team_requests import FINAL_PREFIX
from procgen_kit.cli import arguments
from procgen_kit.submission.remote import Remote, repository_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="a submission's name")
    parser.add_argument("--none", action="store_true", help="let the grader enter your best")
    arguments.add_remote(parser)


def run(options: argparse.Namespace) -> int:
    if bool(options.names) == options.none:
        raise InputError("name the submissions to enter, or give --none to withdraw your choice.")
    remote = Remote(repository_at(arguments.repository_folder(options)), options.remote)
    tags = list(dict.fromkeys(map(remote.submitted_tag, options.names)))
    dropped = [tag for tag in remote.chosen_tags(tags) if tag not in tags]
    if tags or dropped:
        remote.request([FINAL_PREFIX + tag for tag in tags], [FINAL_PREFIX + t for t in dropped])
    else:
        print("Nothing was chosen.")
    return 0
