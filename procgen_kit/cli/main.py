"""Parse the command line, and turn a failure into a message and an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from evaluator import __version__
from evaluator.documents.errors import Failure
from procgen_kit.cli import (
    batch,
    compare,
    doctor,
    evaluate,
    fit,
    grader,
    parity,
    report,
    rollout,
    score,
    status,
    submit,
    sweep,
    train,
    validate,
)
from procgen_kit.rllib.environment import before_importing_ray

_COMMANDS = {
    "train": train,
    "rollout": rollout,
    "validate": validate,
    "score": score,
    "evaluate": evaluate,
    "compare": compare,
    "fit": fit,
    "parity": parity,
    "sweep": sweep,
    "batch": batch,
    "report": report,
    "submit": submit,
    "status": status,
    "grader": grader,
    "doctor": doctor,
}


def main(arguments: Sequence[str] | None = None, submission: Path | None = None) -> int:
    """Run one command and return its exit status. `submission` is found from the cwd if None."""
    options = _parser().parse_args(arguments)
    options.submission = submission or os.environ.get("PROCGEN_KIT_SUBMISSION")
    before_importing_ray(on_cluster=bool(getattr(options, "ray_address", None)))
    try:
        return int(_COMMANDS[options.command].run(options))
    except Failure as failure:
        print(failure, file=sys.stderr)
        return failure.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("procgen-kit", description="Train and score Procgen agents.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary, _, examples = str(module.__doc__).partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # Or each new flag could break someone's abbreviation.
        )
        module.add_arguments(command)
    return parser
