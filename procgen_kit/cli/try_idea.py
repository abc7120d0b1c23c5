"""Find out whether an idea beats its baseline on all 16 games: better, worse or undecided.

examples:
  procgen-kit try experiments/mine.yaml --note "a wider network"
  procgen-kit try --set config.gamma=0.997
  procgen-kit try --against HEAD    # your uncommitted edits
  procgen-kit try --list
"""

import argparse
import json
import os
import time
from contextlib import ExitStack, closing
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.documents.storage import lock_folder
from evaluator.documents.text import display_path, format_duration, pluralise, printable
from evaluator.judging.folder import EvaluationFolder
from evaluator.rules.manifest import read_manifest
from procgen_kit.cli import arguments
from procgen_kit.cli.display import ProgressDisplay, print_report
from procgen_kit.cli.evaluate import add_judge_arguments, judge_options, survive_closed_terminal
from procgen_kit.cli.rules import add_rules, chosen_rules
from procgen_kit.evaluation.judge import Judge, JudgeOptions
from procgen_kit.evaluation.store import EvaluationStore
from procgen_kit.evaluation.trust import choose_isolation
from procgen_kit.ideas.candidates import choose_candidates
from procgen_kit.ideas.outcome import Outcome, SideBroken, check_not_broken
from procgen_kit.ideas.page import write_idea_page
from procgen_kit.ideas.record import IdeaFolder
from procgen_kit.ideas.timings import RunTimings
from procgen_kit.notes import note
from procgen_kit.reports.evaluations import LiveTable, describe_rules, training_notes
from procgen_kit.reports.ideas import idea_json, idea_report, ideas_table

Folders = dict[str, EvaluationFolder]
"""The evaluations of the baseline and of the idea, by those names."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="the idea's experiment (default: the same as for train)")
    arguments.add_overrides(parser)
    add(
        "--against",
        metavar="BASELINE",
        help="an experiment's file, a git revision, or REVISION:FILE "
        "(default: the experiment that aicrowd.json names)",
    )
    add("--note", metavar="TEXT", help="a note to keep with the idea")
    add("--list", action="store_true", help="list the ideas tried so far, and try none")
    add_judge_arguments(parser)
    add_rules(
        parser,
        seeds="the most rounds, each with one more seed on every game (default: 3)",
        steps="env steps in each training (default: 1e6)",
        train_time="ends no run: a run that takes longer is only noted",
        rollout_time="ends no run: a run that takes longer is only noted",
    )


def run(options: argparse.Namespace) -> int:
    submission = arguments.submission_folder(options)
    store = EvaluationStore(submission / "evaluations")
    if options.list:
        _list_ideas(store, options)
        return 0
    survive_closed_terminal()
    with ExitStack() as stack:
        idea, folders, notes, how = _begin(submission, store, options, stack)
        display = stack.enter_context(ProgressDisplay(on_stderr=True))
        record = idea.record()
        display.say(printable(f"Idea: {record.idea}\nBaseline: {record.baseline}"))
        for change in record.changes:
            display.say(printable(f"Changed {change}"))
        games = pluralise(len(record.rules.games), "game")
        display.say(f"On {games}, on the {describe_rules(record.rules)}.")
        judge = Judge(store, list(folders.values()), how, display.say)
        stack.enter_context(closing(judge))
        for text in notes:
            note(text, display.say)
        outcome = _judge_in_rounds(judge, folders, idea, display)
        baseline_notes = training_notes(folders["baseline"])
        for text in training_notes(folders["idea"]):
            if text not in baseline_notes:
                note(f"in the idea's training, {text}", display.say)
        reused = sum(len(side.results) for side in outcome.sides.values()) - judge.runs_trained
        display.say(f"{pluralise(judge.runs_trained, 'run')} trained, and {reused} reused.")
        page = write_idea_page(idea, outcome)
        for name, folder in folders.items():
            display.say(f"The {name}'s runs: {display_path(folder.path)}")
        display.say(f"Page: {display_path(page)}")
    if options.json:
        more = {"runs_trained": judge.runs_trained, "runs_reused": reused, "page": str(page)}
        print(json.dumps(idea_json(idea, outcome) | more, indent=1))
    else:
        print_report(idea_report(outcome))
    return 0


def _list_ideas(store: EvaluationStore, options: argparse.Namespace) -> None:
    if options.file or options.overrides or options.against or options.note:
        raise InputError("--list tries no idea. Give it alone, or with --json.")
    ideas = IdeaFolder.oldest_first(store)
    if options.json:
        print(json.dumps(list(map(idea_json, ideas)), indent=1))
    elif ideas:
        pages = display_path(store.path / "ideas/<id>/index.html")
        print_report(
            [ideas_table(ideas), f"Intervals are 95%. An idea with a verdict has a page, {pages}."]
        )
    else:
        print("No idea has been tried yet. To try one: ./run.sh try --set config.gamma=0.997")


def _begin(
    submission: Path, store: EvaluationStore, options: argparse.Namespace, locks: ExitStack
) -> tuple[IdeaFolder, Folders, list[str], JudgeOptions]:
    """Check the idea, and lock and snapshot both evaluations. Also return notes on the idea."""
    manifest = read_manifest(display_path(submission)).model_copy(update={"debug": False})
    rules = chosen_rules(options, manifest, steps=1_000_000, seeds=3)
    rules = rules.model_copy(update={"time_limits": False})
    file = options.file or (Path(name) if (name := os.environ.get("EXPERIMENT")) else None)
    with choose_candidates(submission, rules, file, options.overrides, options.against) as chosen:
        sides = {"baseline": chosen.baseline, "idea": chosen.idea}
        folders = {name: store.folder_for(each.plan) for name, each in sides.items()}
        notes = list(chosen.idea.notes)
        if shared := chosen.shared_edits():
            notes.append(
                f"Both sides have your uncommitted edits to {', '.join(shared)}. "
                "To make them part of the idea, add --against HEAD."
            )
        if not all(folder.path.exists() for folder in folders.values()):
            notes += chosen.check()
        # Every command locks the folders in the same order, so that two commands cannot deadlock.
        for name in sorted(folders, key=lambda name: folders[name].path):
            folders[name].claim()
            _wait_for_lock(name, folders[name], locks)
            store.begin(folders[name], sides[name])
        isolation = choose_isolation(submission, own_code=True, enabled=not options.no_isolation)
        how = judge_options(options, isolation, *sides.values())
        return IdeaFolder.begin(store, chosen, folders, options.note), folders, notes, how


def _wait_for_lock(name: str, folder: EvaluationFolder, locks: ExitStack) -> None:
    """Ideas share their baseline, so one that is started during another waits for its turn."""
    with ProgressDisplay(on_stderr=True) as display:
        while True:
            try:
                return locks.enter_context(lock_folder(folder.path, "busy"))
            except InputError:
                status = f"Waiting for another command, which is judging the {name}"
                display.show(None, status, topic="waiting")
                time.sleep(0.5)


def _announce_duration(
    judge: Judge, folders: Folders, seeds: range, display: ProgressDisplay
) -> None:
    rounds = [judge.reuse_runs([seed]) for seed in seeds]
    timings = RunTimings(folders.values())
    first, *later = (timings.seconds_for(runs, judge.capacity) for runs in rounds)
    basis = (
        "from the runs timed so far" if timings.measured else "at the default recipe's usual speed"
    )
    expected = format_duration(first)
    if later:
        all_rounds = format_duration(first + sum(later))
        expected += f" if the next round settles it, and {all_rounds} if all rounds are needed"
    display.say(f"Expected to take {expected}, {basis}. If interrupted, repeat the command.")


def _judge_in_rounds(
    judge: Judge, folders: Folders, idea: IdeaFolder, display: ProgressDisplay
) -> Outcome:
    """Add one seed on every game, until the difference is clear or the seeds have run out."""
    all_seeds = idea.record().rules.seed_range
    for number, seed in enumerate(all_seeds, 1):
        if not judge.runs_trained and judge.reuse_runs([seed]):
            _announce_duration(judge, folders, all_seeds[number - 1 :], display)
        title = f"Round {number} of up to {len(all_seeds)}"
        try:
            _judge_round(judge, folders, seed, title, display)
        except SideBroken:
            idea.update(verdict="failed")
            raise
        outcome = Outcome(folders, all_seeds[:number])
        difference = outcome.difference
        is_last = difference.verdict != "undecided" or number == len(all_seeds)
        bounds = {"difference": difference.value, "low": difference.low, "high": difference.high}
        idea.update(verdict=difference.verdict if is_last else "unfinished", seeds=number, **bounds)
        if is_last:
            break
        display.say(f"{title}: undecided so far, at {difference:+.3f}.")
    return outcome


def _judge_round(
    judge: Judge, folders: Folders, seed: int, title: str, display: ProgressDisplay
) -> None:
    def check_sides() -> None:
        for name, folder in folders.items():
            check_not_broken(name, folder)

    def show_progress() -> None:
        if display.show_runs(table):
            check_sides()

    if runs := judge.reuse_runs([seed]):
        seconds = RunTimings(folders.values()).seconds_for(runs, judge.capacity)
        display.say(
            f"{title}: {pluralise(len(runs), 'run')} to train, {min(judge.capacity, len(runs))} at "
            f"a time, in about {format_duration(seconds)}."
        )
        display.show(None, "Running run.sh --setup", topic="setup")
        table = LiveTable(folders, [seed])
        judge.judge([seed], show_progress)
    check_sides()
