"""How a benchmarked program reads its settings and logs its progress. Standard library only."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def read_recipe() -> SimpleNamespace:
    """Return the experiment's resolved `config`, with `threads` and `device`, from `argv[1]`."""
    return parse_recipe(sys.argv[1])


def parse_recipe(text: str) -> SimpleNamespace:
    return json.loads(text, object_hook=lambda keys: SimpleNamespace(**keys))


def log_steps(steps: float) -> None:
    """Log the step count to `argv[2]`. Call with 0 at the first step, then after each batch."""
    with Path(sys.argv[2]).open("a") as log:
        log.write(f"{time.time()} {steps}\n")
