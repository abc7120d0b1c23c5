"""Start a submission in a new folder, with the kit and the judge's client inside it.

examples:
  procgen-kit init my-agent
  procgen-kit init .
"""

import argparse
import shlex
from pathlib import Path

from procgen_kit.install.starter import write_starter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR", help="no file in it is overwritten")


def run(options: argparse.Namespace) -> int:
    write_starter(options.path)
    print(f"Wrote a submission to {options.path}. Its README.md is the way in. Next:\n")
    print(f"  cd {shlex.quote(str(options.path.absolute()))}")
    print('  git init && git add -A && git commit -m "Start from procgen-kit"')
    print("  ./run.sh --train")
    return 0
