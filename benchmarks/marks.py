"""How a contender is told its work, and says how far it is. Standard library only."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def recipe() -> SimpleNamespace:
    """The experiment's resolved `config`, with `threads` and `device`, from the command line."""
    return read_recipe(sys.argv[1])


def read_recipe(text: str) -> SimpleNamespace:
    return json.loads(text, object_hook=lambda keys: SimpleNamespace(**keys))


def mark(steps: float) -> None:
    """Call this at the first step with 0, and then after each batch with the steps so far."""
    with Path(sys.argv[2]).open("a") as marks:
        marks.write(f"{time.time()} {steps}\n")
