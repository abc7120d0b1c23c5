"""Compare two evaluations, game by game.

examples:
  procgen-kit compare evaluations/before evaluations/after
"""

import argparse
from pathlib import Path

from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.summary import EvaluationSummary, compare
from procgen_kit.cli.display import print_report
from procgen_kit.reports.evaluations import comparison_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the baseline evaluation's folder")
    parser.add_argument("b", type=Path, metavar="B", help="the evaluation to compare with A")


def run(options: argparse.Namespace) -> int:
    a, b = (EvaluationSummary(EvaluationFolder(path)) for path in (options.a, options.b))
    print_report(comparison_report(a, b, compare(a, b)))
    return 0
