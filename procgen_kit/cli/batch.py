"""Run a sweep on AWS Batch.

examples:
  procgen-kit batch submit experiments/impala-baseline.yaml --games all --seeds 3 --dry-run
  procgen-kit batch status outputs/impala-baseline/sweep-1a2b3c4d
  procgen-kit batch collect outputs/impala-baseline/sweep-1a2b3c4d --checkpoints
"""

import argparse
import sys
from pathlib import Path

from evaluator.documents.errors import InputError
from evaluator.documents.parser import read_yaml
from evaluator.documents.storage import lock_folder
from evaluator.documents.text import display_path
from procgen_kit.cli import arguments
from procgen_kit.cli.sweep import add_plan_arguments, chosen_plan, report_results, sweep_folder
from procgen_kit.cloud import batch
from procgen_kit.cloud.settings import AwsSettings, describe_cost
from procgen_kit.install.environment import require_extra
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.reports.sweeps import describe_plan
from procgen_kit.sweeps.plan import projected_hours
from procgen_kit.sweeps.record import Sweep, trial_name
from procgen_kit.sweeps.storage import S3

_RULES_SPEED = 1111  # Steps per second needed for the rules' 8M steps in two hours.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    submit = actions.add_parser("submit", help="estimate the cost and submit the unfinished runs")
    add_plan_arguments(submit)
    submit.add_argument(
        "--aws", type=Path, metavar="FILE", help="AWS settings (default: deploy/aws.yaml)"
    )
    submit.add_argument("--yes", action="store_true", help="do not ask for confirmation")
    for name, summary in (
        ("status", "count the runs in each state"),
        ("cancel", "terminate the sweep's jobs; their saved work stays in S3"),
        ("collect", "download the runs so far, and save the best trial as best.yaml"),
    ):
        action = actions.add_parser(name, help=summary)
        action.add_argument("sweep", type=Path, metavar="DIR", help="the sweep's folder")
    action.add_argument("--checkpoints", action="store_true", help="download the checkpoints too")


def run(options: argparse.Namespace) -> int:
    registry = PluginRegistry(arguments.submission_folder(options))
    if options.action == "submit":
        return _submit(options, registry)
    require_extra("aws", registry.submission)
    if options.action == "cancel":
        print(f"Jobs cancelled: {batch.cancel(options.sweep)}. Submit again to resume them.")
        return 0
    counts, reasons = batch.job_states(options.sweep)
    summary = ", ".join(f"{count} {state.lower()}" for state, count in counts.items())
    print("\n".join([summary or "Batch no longer has a record of these jobs.", *reasons]))
    if options.action == "status":
        return 0
    with lock_folder(options.sweep, "a sweep is still running here"):
        batch.collect(sweep := Sweep.read(options.sweep.resolve()), options.checkpoints)
    return report_results(sweep, registry)


def _submit(options: argparse.Namespace, registry: PluginRegistry) -> int:
    aws_file = options.aws or display_path(registry.submission / "deploy/aws.yaml")
    aws = read_yaml(aws_file).read_as(AwsSettings)
    plan, trials = chosen_plan(options, registry)
    if plan.is_adaptive:
        raise InputError(
            f"{plan.sweep.method} stops or changes trials as they run, which Batch cannot do. "
            "Use --method random, or ./run.sh sweep on a Ray cluster."
        )
    speed = options.speed or _RULES_SPEED
    folder = sweep_folder(options, plan)
    hours = {trial_name(i): projected_hours(trial, speed) for i, trial in enumerate(trials)}
    print(describe_plan(plan))
    if options.dry_run:
        print(describe_cost(aws, list(hours.values()) * len(plan.pairs), speed))
        return 0

    require_extra("aws", registry.submission)
    S3(aws.storage).check()
    Sweep.claim(folder)
    with lock_folder(folder, "a sweep is still running here"):
        if batch.active_jobs(folder):
            raise InputError(f"{display_path(folder)}: has active jobs. Wait, or cancel them.")
        sweep = Sweep.begin(folder, plan, registry.submission, aws.storage)
        for text in sweep.notes:
            note(text)
        batch.collect(sweep, checkpoints=False)
        if not (tasks := batch.unfinished_tasks(sweep)):
            return report_results(sweep, registry)
        print(f"Runs to submit: {len(tasks):,}, with the code in {display_path(sweep.snapshot)}")
        print(describe_cost(aws, [hours[task.trial] for task in tasks], speed))
        answer = input("Submit? [y/N] ") if not options.yes and sys.stdin.isatty() else ""
        if not (options.yes or answer.lower() in ("y", "yes")):
            raise InputError("Nothing was submitted. To submit without confirmation, add --yes.")
        ids = batch.submit(sweep, tasks, aws)
    print(f"Submitted as {', '.join(ids)}. Next: ./run.sh batch status {display_path(folder)}")
    return 0
