"""Show your team's submissions, scores, failure logs and quota, from the grader's git remote.

examples:
  procgen-kit status
  procgen-kit status wider-net
  procgen-kit status --json
"""

import argparse
import json

from evaluator.documents.errors import InputError, suggestion
from evaluator.grader.repository import submission_tag
from evaluator.grader.status import STATUS
from procgen_kit.cli import arguments
from procgen_kit.cli.display import print_report
from procgen_kit.reports.submissions import status_report
from procgen_kit.submission.remote import Remote, repository_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    name_help = "the submission to show in detail (default: the latest)"
    parser.add_argument("name", nargs="?", metavar="NAME", help=name_help)
    parser.add_argument("--json", action="store_true", help="print the full status as JSON")
    arguments.add_remote(parser)


def run(options: argparse.Namespace) -> int:
    remote = Remote(repository_at(arguments.repository_folder(options)), options.remote)
    if not (status := remote.status):
        raise InputError(
            f"{remote.name} is not a procgen-kit grader. Choose one with --remote. If a grader "
            "fetches from there, your status is on your team's pages: ask the organiser for them."
        )
    tags = [submission["tag"] for submission in status["submissions"]]
    tag = options.name and submission_tag(options.name)
    if tag and tag not in tags:
        raise InputError(f"{status['team']} has not submitted {tag!r}. {suggestion(tag, tags)}")
    if options.json:
        print(json.dumps(STATUS.stamp(status), indent=1))
    else:
        print_report(status_report(status, tag))
    return 0
