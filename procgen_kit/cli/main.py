"""Parse the command line, and turn a failure into a message and an exit status."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from evaluator import __version__
from evaluator.documents.errors import Failure, InputError
from evaluator.limits.host import describe_shortage
from procgen_kit.cli.arguments import submission_folder
from procgen_kit.plugins.libraries import before_importing_ray
from procgen_kit.streams import tolerate_closed_outputs

_COMMAND_NAMES = (
    *("init", "train", "rollout", "validate", "score", "try", "evaluate", "debug", "compare"),
    *("fit", "parity", "sweep", "study", "batch", "report", "submit", "status", "cancel", "choose"),
    *("grader", "doctor"),
)
_MODULE_NAMES = {"try": "try_idea"}  # `try` is one of Python's keywords.
COMMANDS = {
    name: importlib.import_module(f"procgen_kit.cli.{_MODULE_NAMES.get(name, name)}")
    for name in _COMMAND_NAMES
}
_PLUGIN_COMMANDS = (
    *("train", "rollout", "validate", "fit", "parity", "sweep", "study", "batch", "submit"),
    "try",
)


def main(arguments: Sequence[str] | None = None, submission: Path | None = None) -> int:
    """Run one command and return its exit status. By default the submission is found from cwd."""
    if sys.stdout is sys.__stdout__:  # Unless the caller is capturing the output.
        tolerate_closed_outputs()
    options = command_line().parse_args(arguments)
    options.submission = submission
    before_importing_ray(on_cluster=bool(getattr(options, "ray_address", None)))
    if arguments is None and options.command in _PLUGIN_COMMANDS:
        _switch_to_submission_kit(options)
    try:
        return int(COMMANDS[options.command].run(options))
    except Failure as failure:
        print(failure, file=sys.stderr)
        return failure.exit_status
    except OSError as error:
        if not (shortage := describe_shortage(error)):
            raise
        print(shortage, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _switch_to_submission_kit(options: argparse.Namespace) -> None:
    """Restart with the submission's own copy of the kit, which Ray's workers and the judge run."""
    try:
        folder = submission_folder(options)
    except InputError:  # A command that needs a submission reports this itself.
        return
    own = folder / "procgen_kit/cli/main.py"
    paths = [str(folder), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if own.is_file() and not own.samefile(__file__) and paths[1:2] != paths[:1]:  # Only once.
        path = os.pathsep.join(paths)
        command = [sys.executable, "-P", "-m", "procgen_kit", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("procgen-kit", description="Train and score Procgen agents.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary, _, examples = str(module.__doc__).partition("\n\n")
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # Otherwise a new flag could break someone's abbreviation.
        )
        module.add_arguments(command)
    return parser
