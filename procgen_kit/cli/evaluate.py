"""Judge a submission as the competition would: on all 16 games, under the real limits.

examples:
  procgen-kit evaluate --preset smoke
  procgen-kit evaluate --games bigfish,starpilot --steps 1e6 --seeds 3 --jobs 2
  procgen-kit evaluate examples/bandit --track generalization --json
"""

import argparse
import json
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.documents.storage import lock_folder
from evaluator.documents.text import display_path, format_duration
from evaluator.games import library
from evaluator.games.settings import GameSettings
from evaluator.judging.evaluation import Executor, default_jobs, judge_in_background
from evaluator.judging.folder import EvaluationFolder, EvaluationPlan
from evaluator.judging.game import judge_game
from evaluator.judging.set_up import environment_for, set_up
from evaluator.judging.snapshot import SubmissionFiles, commit_of, select_files
from evaluator.judging.summary import EvaluationSummary
from evaluator.pages.evaluation import write_evaluation_page
from evaluator.rules.manifest import read_manifest
from evaluator.rules.rules import Rules
from procgen_kit.cli import arguments
from procgen_kit.cli.display import ProgressDisplay, print_report
from procgen_kit.cli.rules import add_rules, chosen_rules
from procgen_kit.experiment.file import read_experiment
from procgen_kit.experiment.judged import overridden_settings
from procgen_kit.reports.evaluations import LiveTable, describe_rules, evaluation_report

_MAX_TRAINING_NOTES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", metavar="DIR", help="the submission (default: this one)")
    add(
        "-f",
        "--experiment",
        type=Path,
        metavar="FILE",
        help="default: the one named in aicrowd.json",
    )
    add("--out", type=Path, metavar="DIR", help="results folder (default: under evaluations/)")
    add("--jobs", type=arguments.positive, metavar="N", help="number of runs to judge in parallel")
    add("--ray-address", metavar="ADDRESS", help="distribute the games over this Ray cluster")
    add("--json", action="store_true", help="print the result as JSON")
    add("--no-isolation", action="store_true", help="run the agent without the sandbox")
    add_rules(parser)


def run(options: argparse.Namespace, evaluations: Path | None = None) -> int:
    """Run the evaluation. `evaluations`, if given, replaces the submission's `evaluations/`."""
    # Survive a closed terminal. Use a no-op handler, because agents would inherit SIG_IGN.
    signal.signal(signal.SIGHUP, lambda *_: None)
    submission = arguments.submission_folder(options)
    script = submission / "run.sh"
    if not script.is_file():
        raise InputError(f"{display_path(submission)}: no run.sh here. Name a submission's folder.")
    if b"\r\n" in script.read_bytes():
        raise InputError(f"{display_path(script)}: has Windows line endings. Save it with LF.")
    manifest = read_manifest(display_path(submission))
    rules = chosen_rules(options, manifest)
    files = select_files(submission, rules.max_file_mb)
    experiment = _experiment_path(options.experiment, manifest.experiment, files)
    notes = files.left_out + overridden_setting_notes(rules, submission, experiment)
    plan = EvaluationPlan.of(files, rules, str(experiment))

    default = (evaluations or submission / "evaluations") / plan.short_name
    folder = EvaluationFolder((options.out or default).resolve())
    if not options.out and not folder.path.exists():
        notes += _unfinished_notes(default.parent, plan)
    folder.claim()
    with lock_folder(folder.path, "still being judged"), ProgressDisplay(on_stderr=True) as display:
        folder.begin(plan, files, commit_of(submission))
        display.say(f"Judging {submission} on the {describe_rules(rules)}")
        display.say(f"Results: {display_path(folder.path)}")
        for note in notes:
            display.say(f"Note: {note}")
        for run in (folder.game(*pair).name for pair in folder.damaged()):
            display.say(
                f"{run}: result.json is damaged. Judging it again; see damaged/ for its files."
            )
        if folder.unfinished():
            _judge(folder, plan, options, display)
        else:
            display.say("Already judged. To judge a game again, delete its folder in games/.")
        for note in _training_notes(folder):
            if note not in notes:
                display.say(f"Note from training: {note}")
        summary = EvaluationSummary(folder)
        if not summary.missing:
            display.say(f"Curves and videos: {display_path(write_evaluation_page(summary))}")

    if options.json:
        print(json.dumps(summary.as_json(), indent=1))
    else:
        print_report(evaluation_report(summary))
    return 0 if all(each.verdict.passed for each in summary.results.values()) else 1


def _experiment_path(given: Path | None, named: str, files: SubmissionFiles) -> Path:
    """Return the experiment's path relative to the submission. Only kit-based agents need one."""
    path = Path(os.path.normpath(files.root / (given or named)))
    if given and given.exists():
        path = given.resolve()
    name = Path(os.path.relpath(path, files.root))
    if name not in files.names and (given or _uses_the_kit(files.root)):
        raise InputError(
            f"{given or named}: not among the submission's files. "
            f"The experiment must be inside {files.root}, and must not be ignored by git."
        )
    return name


def overridden_setting_notes(rules: Rules, submission: Path, experiment: Path) -> list[str]:
    if not _uses_the_kit(submission):
        return []
    document = read_experiment(display_path(submission / experiment)).document
    return overridden_settings(
        document, GameSettings.by_rules(rules, rules.games[0], training=True)
    )


def _unfinished_notes(evaluations: Path, plan: EvaluationPlan) -> Iterator[str]:
    """Warn of unfinished evaluations with the same rules, which the user may expect to resume."""
    for path in evaluations.glob("*/evaluation.json"):
        with suppress(InputError):
            other = EvaluationFolder(path.parent)
            if other.record().plan.rules == plan.rules and other.unfinished():
                changed = ", ".join(plan.differences(other.record().plan))
                why = f"differs in {changed}: starting a new evaluation"
                yield f"{display_path(other.path)} is unfinished, but {why}."


def _training_notes(folder: EvaluationFolder) -> list[str]:
    """Return the agent's own notes, such as those on unsaved state, which can explain a score."""
    logs = sorted(folder.path.glob("games/*/train.log"))
    lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
    notes = (x.removeprefix("Note: ") for x in lines if x.startswith("Note: ") and x.isprintable())
    return list(dict.fromkeys(notes))[:_MAX_TRAINING_NOTES]


def _uses_the_kit(submission: Path) -> bool:
    return (submission / "procgen_kit").is_dir()


def _judge(
    folder: EvaluationFolder,
    plan: EvaluationPlan,
    options: argparse.Namespace,
    display: ProgressDisplay,
) -> None:
    library.locate()  # Download the engine once here, rather than in each run's env server.
    with ExitStack() as stack:
        executor: Executor = judge_game
        jobs = options.jobs or default_jobs(plan.rules)
        if options.ray_address:
            from procgen_kit.cluster.executor import join_cluster

            # Workers import the evaluation's own copy of `evaluator`, as local env servers do.
            cluster = stack.enter_context(
                join_cluster(options.ray_address, folder.judge, display.say)
            )
            executor, jobs = cluster.judge, options.jobs or cluster.capacity(plan.rules)
        remaining = len(folder.unfinished())
        longest = math.ceil(remaining / jobs) * plan.rules.longest_game_seconds
        display.say(
            f"{remaining} of {len(plan.pairs)} runs to judge, {min(jobs, remaining)} at a time, in "
            f"at most {format_duration(longest)}. If interrupted, repeat the command to continue."
        )
        display.show(None, "Running run.sh --setup", topic="setup")
        environment = environment_for(folder.snapshot)
        set_up(folder, environment)
        isolate = not options.no_isolation
        judging = judge_in_background(folder, environment, jobs, isolate, executor)
        all_done = stack.enter_context(judging)
        table = LiveTable(folder, plan)
        done = False
        while not done:
            time.sleep(0.25)
            done = all_done()
            for line in table.newly_finished():
                display.say(line)
            display.show_either(*table.render())
