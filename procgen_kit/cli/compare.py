"""Say whether the runs, sweep or evaluation B is better than A, and compare them game by game.

examples:
  procgen-kit compare evaluations/before evaluations/after
  procgen-kit compare outputs/cpu outputs/mine --json
"""

import argparse
import json
from pathlib import Path

from procgen_kit.cli.display import print_report
from procgen_kit.reports.comparisons import comparison_json, comparison_report
from procgen_kit.results.comparison import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the folder of the baseline's results")
    parser.add_argument("b", type=Path, metavar="B", help="the results to compare with A")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    comparison = compare(options.a, options.b)
    if options.json:
        print(json.dumps(comparison_json(comparison), indent=1))
    else:
        print_report(comparison_report(comparison, (options.a, options.b)))
    return 0
