"""Run an agent against a local env server, in the foreground, so that breakpoints work.

examples:
  procgen-kit debug examples/bandit --game maze
  procgen-kit debug --steps 1e5 -- agent.py --train
  procgen-kit debug --rollout --episodes 20 -- python -m pdb agent.py --rollout
"""

import argparse
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from evaluator.documents.errors import Failure, InputError
from evaluator.documents.settings import one_of
from evaluator.games import library
from evaluator.games.settings import GameSettings
from evaluator.judging.set_up import environment_for
from evaluator.judging.task import judge_variables, run_sh
from evaluator.limits.capacity import usable_cpus
from evaluator.proxy.protocol import PhaseReport, Terms
from evaluator.proxy.server_process import PACKAGE_ROOT, ServerProcess
from evaluator.rules.manifest import Manifest, read_manifest
from evaluator.rules.ranges import GAMES
from evaluator.rules.rules import Rules
from procgen_kit.cli.rules import add_rules, chosen_rules
from procgen_kit.notes import format_note

_NO_TIME_LIMIT = 365 * 24 * 3600.0  # A breakpoint must not end the phase.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    agent_help = "a submission's folder or, after --, a Python script or any command"
    add("agent", nargs="+", metavar="AGENT", help=agent_help)
    add("--train", action="store_true", help="run training (a command's default)")
    add("--rollout", action="store_true", help="run the rollout (a folder's default is both)")
    add("--game", help="default: starpilot, or the first of a rules file's games")
    add("--out", type=Path, metavar="DIR", help="the agent's OUTPUTS_DIR (default: outputs/debug)")
    keys = ("track", "steps", "train_time", "episodes", "rollout_time")
    add_rules(parser, *keys, default_preset="smoke")


def run(options: argparse.Namespace) -> int:
    first, *rest = options.agent
    folder = Path(first).resolve() if Path(first).is_dir() else None
    if folder and (rest or not (folder / "run.sh").is_file()):
        raise InputError(f"{first}: name a folder that has a run.sh, and nothing after it.")
    manifest = read_manifest(Path(first)) if folder else Manifest()
    options.preset = options.preset or "smoke"
    rules = _without_time_limits(chosen_rules(options, manifest), options)
    game = _chosen_game(options.game, rules)
    outputs = (options.out or Path("outputs/debug")).resolve()
    outputs.mkdir(parents=True, exist_ok=True)
    environment = environment_for(folder) if folder else Path(sys.prefix)
    experiment = manifest.experiments[rules.track]
    variables = os.environ | judge_variables(PACKAGE_ROOT, experiment, environment)
    variables["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", str(PACKAGE_ROOT))
    library.locate()
    if folder and (status := _run(run_sh("--setup"), folder, variables)):
        raise Failure(f"run.sh --setup exited with {status}.")

    variables |= {"OUTPUTS_DIR": str(outputs), "EPISODES": str(rules.episodes)}
    phases = [phase for phase in ("train", "rollout") if getattr(options, phase)]
    script = [sys.executable] if first.endswith(".py") else []
    for phase in phases or (["train", "rollout"] if folder else ["train"]):
        training = phase == "train"
        terms = Terms.by_rules(rules, GameSettings.by_rules(rules, game, training), 0, training)
        command = run_sh(f"--{phase}") if folder else [*script, *options.agent]
        if not _run_phase(terms, command, folder, variables):
            return 1
    return 0


def _without_time_limits(rules: Rules, options: argparse.Namespace) -> Rules:
    keys = [key for key in ("train_time", "rollout_time") if getattr(options, key) is None]
    return rules.model_copy(update=dict.fromkeys(keys, _NO_TIME_LIMIT))


def _chosen_game(given: str | None, rules: Rules) -> str:
    default = "starpilot" if rules.games == GAMES else rules.games[0]
    try:
        return one_of("game", given or default, GAMES)
    except ValueError as error:
        raise InputError(f"--game: {error}") from None


def _run_phase(
    terms: Terms, command: list[str], folder: Path | None, variables: dict[str, str]
) -> bool:
    """Run the command, print what the server saw, and return whether the judge would accept it."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ServerProcess(
            Path(scratch, "socket"), terms, secrets.randbits(128), cpus=usable_cpus()
        ) as server,
    ):
        status = _run(command, folder, variables | {library.SERVER_VARIABLE: str(server.address)})
        report = server.finish()
    problems = [f"Rule broken: {report.violation}"] if report.violation else []
    if status:
        problems.append(f"The agent exited with status {status}.")
    if terms.episodes and report.ended_by != "episodes":
        problems.append(f"The rollout played {report.episodes:,} of {terms.episodes:,} episodes.")
    notes = [format_note(f"the rules override the agent's {key}.") for key in report.ignored]
    print(
        "\n".join([_describe(terms, report), *notes, *problems, *report.mistakes]), file=sys.stderr
    )
    return not problems


def _describe(terms: Terms, report: PhaseReport) -> str:
    name = "Rollout" if terms.episodes else "Training"
    text = (
        f"{name} on {terms.game.env_name}: {report.steps:,} steps in {report.seconds:.1f} s. "
        f"Episodes finished: {report.episodes:,}."
    )
    if report.returns:
        mean = statistics.fmean(report.returns)
        score = terms.game.score_range.score(mean)
        which = (
            f" of the last {len(report.returns)}" if len(report.returns) < report.episodes else ""
        )
        text += f" Mean return{which}: {mean:.2f} (score {score:.3f})."
    return text


def _run(command: list[str], folder: Path | None, variables: dict[str, str]) -> int:
    """Run a command on this terminal. Ctrl-C is left to it, since a debugger uses that key."""
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.run(command, cwd=folder, env=variables).returncode
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{command[0]}: {error.strerror}. Name a folder or a program.") from None
    finally:
        signal.signal(signal.SIGINT, previous)
