"""Judge a submission as the competition would: on all 16 games, under the real limits.

examples:
  procgen-kit evaluate --preset smoke
  procgen-kit evaluate --games bigfish,starpilot --steps 1e6 --seeds 3 --jobs 2
  procgen-kit evaluate examples/bandit --track generalization --json
"""

import argparse
import json
import math
import signal
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from evaluator.documents.storage import lock_folder
from evaluator.documents.text import display_path, format_duration
from evaluator.judging.folder import EvaluationFolder, EvaluationPlan
from evaluator.judging.isolation import Isolation
from evaluator.judging.summary import EvaluationSummary
from evaluator.pages.evaluation import write_evaluation_page
from evaluator.rules.manifest import read_manifest
from procgen_kit.cli import arguments
from procgen_kit.cli.display import ProgressDisplay, print_report
from procgen_kit.cli.rules import add_rules, chosen_rules
from procgen_kit.evaluation.candidate import Candidate
from procgen_kit.evaluation.judge import Judge, JudgeOptions
from procgen_kit.evaluation.store import EvaluationStore
from procgen_kit.evaluation.trust import choose_isolation, is_own_folder
from procgen_kit.notes import note
from procgen_kit.reports.evaluations import (
    LiveTable,
    describe_rules,
    evaluation_report,
    training_notes,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", metavar="DIR", help="the submission (default: this one)")
    add(
        "-f",
        "--experiment",
        type=Path,
        metavar="FILE",
        help="default: the one that aicrowd.json names for the track",
    )
    add("--out", type=Path, metavar="DIR", help="results folder (default: under evaluations/)")
    add_judge_arguments(parser)
    add_rules(parser)


def add_judge_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=arguments.positive, metavar="N", help="number of runs to judge in parallel")
    add("--ray-address", metavar="ADDRESS", help="distribute the runs over this Ray cluster")
    add("--json", action="store_true", help="print the result as JSON")
    add("--no-isolation", action="store_true", help="run the submission without the sandbox")


def judge_options(
    options: argparse.Namespace, isolation: Isolation, *candidates: Candidate
) -> JudgeOptions:
    shown = tuple(path for each in candidates for path in each.outside_data)
    if isolation.own_code:  # Another person's experiment could name any of the user's files.
        isolation = replace(isolation, shown=shown)
    return JudgeOptions(options.jobs, options.ray_address, isolation)


def survive_closed_terminal() -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)  # Not SIG_IGN, which agents would inherit.


def run(options: argparse.Namespace, evaluations: Path | None = None) -> int:
    """For an export of the user's own commit, `evaluations` is that of the user's submission."""
    survive_closed_terminal()
    submission = arguments.submission_folder(options)
    rules = chosen_rules(options, read_manifest(display_path(submission)))
    own_code = bool(evaluations) or is_own_folder(submission, arguments.own_folder(options))
    isolation = choose_isolation(submission, own_code, enabled=not options.no_isolation)
    candidate = Candidate.read(submission, rules, options.experiment, isolation=isolation)
    plan, notes = candidate.plan, candidate.notes
    store = EvaluationStore(evaluations or submission / "evaluations", own_code)
    folder = EvaluationFolder(options.out.resolve()) if options.out else store.folder_for(plan)
    if not options.out and not folder.path.exists():
        notes += _unfinished_notes(store, plan)
    folder.claim()
    with lock_folder(folder.path, "still being judged"), ProgressDisplay(on_stderr=True) as display:
        store.begin(folder, candidate)
        display.say(f"Judging {submission} on the {describe_rules(rules)}")
        display.say(f"Results: {display_path(folder.path)}")
        for text in notes:
            note(text, display.say)
        for run in (folder.game(*pair).name for pair in folder.damaged()):
            display.say(
                f"{run}: result.json is damaged. Judging it again; see damaged/ for its files."
            )
        how = judge_options(options, isolation, candidate)
        with closing(Judge(store, [folder], how, display.say)) as judge:
            _judge(judge, folder, plan, display)
        for text in training_notes(folder):
            if text not in notes:
                note(f"in training, {text}", display.say)
        summary = EvaluationSummary(folder)
        if not summary.missing:
            display.say(f"Curves and videos: {display_path(write_evaluation_page(summary))}")

    if options.json:
        counts = {"runs_trained": judge.runs_trained}
        counts["runs_reused"] = len(plan.pairs) - judge.runs_trained
        print(json.dumps(summary.as_json() | counts, indent=1))
    else:
        print_report(evaluation_report(summary))
    return 0 if all(each.verdict.passed for each in summary.results.values()) else 1


def _unfinished_notes(store: EvaluationStore, plan: EvaluationPlan) -> Iterator[str]:
    """Warn of unfinished evaluations with the same rules, which the user may expect to resume."""
    for other, record in store.evaluations():
        changed = ", ".join(plan.differences(record.plan))
        if changed and record.plan.rules == plan.rules and other.unfinished():
            why = f"differs in {changed}: starting a new evaluation"
            yield f"{display_path(other.path)} is unfinished, but {why}."


def _judge(
    judge: Judge, folder: EvaluationFolder, plan: EvaluationPlan, display: ProgressDisplay
) -> None:
    rules = plan.rules
    if not (remaining := len(judge.reuse_runs(rules.seed_range))):
        display.say("Already judged: nothing that can affect these runs has changed.")
        display.say(
            f"To judge a run again, delete its folder in {display_path(folder.path)}/games."
        )
        return
    jobs = min(judge.capacity, remaining)
    longest = format_duration(math.ceil(remaining / jobs) * rules.longest_game_seconds)
    within = f", in at most {longest}" if rules.time_limits else ""
    display.say(
        f"{remaining} of {len(plan.pairs)} runs to judge, {jobs} at a time{within}. "
        "If interrupted, repeat the command to continue."
    )
    display.show(None, "Running run.sh --setup", topic="setup")
    table = LiveTable({"": folder}, rules.seed_range)
    judge.judge(rules.seed_range, lambda: display.show_runs(table))
