"""Print the score of runs, sweeps, evaluations or rollouts on each game, and over all games.

examples:
  procgen-kit score outputs/cpu evaluations/1a2b3c4d
  procgen-kit score coinrun.json bigfish.json --by-level
"""

import argparse
from pathlib import Path

from procgen_kit.cli.display import print_report
from procgen_kit.reports.scores import score_tables
from procgen_kit.results.run_loader import RunLoader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="folders to search, or rollout files",
    )
    parser.add_argument(
        "--by-level", action="store_true", help="also print each level's mean return, worst first"
    )


def run(options: argparse.Namespace) -> int:
    print_report(score_tables(RunLoader(options.paths), options.by_level))
    return 0
