"""Print each game's rollout score, and the mean over the games.

examples:
  procgen-kit score outputs/quick
  procgen-kit score coinrun.json bigfish.json --by-level
"""

import argparse
from pathlib import Path

from procgen_kit.cli.display import print_report
from procgen_kit.reports.scores import find_rollouts, score_tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="rollout files, or folders to search for them",
    )
    parser.add_argument(
        "--by-level", action="store_true", help="also print each level's mean return, worst first"
    )


def run(options: argparse.Namespace) -> int:
    print_report(score_tables(find_rollouts(options.paths), options.by_level))
    return 0
