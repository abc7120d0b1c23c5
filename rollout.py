#!/usr/bin/env python3
"""The same as `procgen-kit rollout`, on the submission that holds this file. Try --help."""

import sys
from pathlib import Path

from procgen_kit.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rollout", *sys.argv[1:]], submission=Path(__file__).parent))
