"""Cancel a queued or running submission. Its quota is returned if judging has not begun.

examples:
  procgen-kit cancel wider-net
"""

import argparse

from evaluator.grader.team_requests import CANCEL_PREFIX
from procgen_kit.cli import arguments
from procgen_kit.submission.remote import Remote, repository_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the submission, as named to `submit`")
    arguments.add_remote(parser)


def run(options: argparse.Namespace) -> int:
    remote = Remote(repository_at(arguments.repository_folder(options)), options.remote)
    remote.request([CANCEL_PREFIX + remote.submitted_tag(options.name)])
    return 0
