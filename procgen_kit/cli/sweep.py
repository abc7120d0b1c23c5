"""Train an experiment on many games, seeds and hyperparameters, and save the best as best.yaml.

examples:
  procgen-kit sweep experiments/impala-baseline.yaml --games all --seeds 3 --dry-run
  procgen-kit sweep experiments/sweeps/pbt.yaml --ray-address auto --storage s3://mine/sweeps
  procgen-kit sweep experiments/muon.yaml --set 'config.lr={grid_search: [3e-4, 1e-3]}'
"""

import argparse
import itertools
import signal
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from evaluator.documents.parser import parse_yaml
from evaluator.documents.storage import lock_folder
from evaluator.documents.text import display_path
from evaluator.games.library import under_judge
from procgen_kit.cli import arguments
from procgen_kit.cli.display import ProgressDisplay, print_report
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.file import with_overrides
from procgen_kit.install.environment import require_extra
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error
from procgen_kit.reports.sweeps import describe_plan, runs_table, sweep_report
from procgen_kit.streams import redirected
from procgen_kit.sweeps.gpus import describe_this_machine, gpu_memory_estimator
from procgen_kit.sweeps.packing import pack_runs
from procgen_kit.sweeps.plan import SweepPlan, make_plan, projected_hours
from procgen_kit.sweeps.record import Sweep, write_best_experiment
from procgen_kit.sweeps.storage import S3

_FLAGS = ("games", "seeds", "method", "samples", "episodes")
_MAX_TRIALS_TIMED = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plan_arguments(parser)
    parser.add_argument("--ray-address", metavar="ADDRESS", help="spread the runs over a cluster")
    parser.add_argument("--storage", metavar="S3_URL", help="store the runs in S3, not in --out")


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment_to_check(parser)
    add, positive = parser.add_argument, arguments.positive
    add("--games", metavar="A,B", help="game names, or all (default: the experiment's game)")
    add("--seeds", type=positive, metavar="N", help="number of seeds for each game")
    add("--method", help="search method: random (the default), asha, bohb or pbt")
    add("--samples", type=positive, metavar="N", help="number of samples from the search space")
    add("--episodes", type=arguments.whole, metavar="N", help="score by a final N-episode rollout")
    add(
        "--compare",
        nargs="+",
        action="append",
        metavar=("NAME", "KEY=VALUE"),
        help="a method to compare, and the keys that it changes; may be repeated",
    )
    add("--out", type=Path, metavar="DIR", help="sweep folder (default: in outputs/<experiment>/)")
    add("--dry-run", action="store_true", help="only list the runs and estimate their duration")
    add("--speed", type=positive, metavar="N", help="steps per second to assume in the estimate")
    parser.set_defaults(local_dir=None)


def chosen_plan(
    options: argparse.Namespace,
    registry: PluginRegistry,
    prepare: Callable[[Document], Document] = lambda document: document,
) -> tuple[SweepPlan, list[Experiment]]:
    """`prepare` changes the file's experiment before the flags do."""
    if under_judge():
        raise InputError("the judge trains one experiment, not a sweep. Submit its best.yaml.")
    _, name, document = arguments.chosen_experiment(options)
    document = with_overrides(prepare(document), options.overrides)
    if methods := getattr(options, "compare", None):
        document = document.replacing(["sweep", "compare"], _parse_methods(methods), "--compare")
    for flag in _FLAGS:
        if (value := getattr(options, flag, None)) is not None:
            document = document.replacing(["sweep", flag], value, f"--{flag}")
    return make_plan(name, document, registry)


def _parse_methods(flags: list[list[str]]) -> dict[str, dict[str, Any]]:
    methods: dict[str, dict[str, Any]] = {}
    for name, *changes in flags:
        if name in methods or name.startswith("config.") or not all("=" in c for c in changes):
            raise InputError(
                f"--compare {' '.join([name, *changes])}: give a new name and then KEY=VALUE "
                "pairs, as in --compare PLR config.level_sampler=plr. Put the file first."
            )
        pairs = (change.split("=", 1) for change in changes)
        methods[name] = {key: parse_yaml(value, f"--compare {name}").data for key, value in pairs}
    return methods


def sweep_folder(options: argparse.Namespace, plan: SweepPlan) -> Path:
    """By default, each version of the code gets a folder: `sweep-<plan>`, `sweep-<plan>-2`, ..."""
    if options.out:
        return Path(options.out).resolve()
    submission = arguments.submission_folder(options)
    first = arguments.outputs_folder(options) / plan.name / f"sweep-{plan.digest}"
    later = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    for folder in itertools.chain([first], later):
        exists = (folder / "sweep.json").exists()
        if not (exists and Sweep.read(folder).has_runs_of_other_code(submission)):
            break
        note(f"{display_path(folder)} has this sweep's runs with other code.")
    return folder.resolve()


def run(options: argparse.Namespace) -> int:
    registry = PluginRegistry(arguments.submission_folder(options))
    return run_plan(options, *chosen_plan(options, registry), registry)


def run_plan(
    options: argparse.Namespace, plan: SweepPlan, trials: list[Experiment], registry: PluginRegistry
) -> int:
    print(describe_plan(plan))
    described = trials if plan.sweep.compare else trials[:1]
    for text in dict.fromkeys(each for trial in described for each in trial.notes):
        note(text)
    if options.dry_run:
        _print_estimate(plan, trials, options.speed, registry)
        return 0
    needs = {"bohb": plan.sweep.method == "bohb", "aws": options.storage, "wandb": trials[0].wandb}
    for extra in (name for name, needed in needs.items() if needed):
        require_extra(extra, registry.submission)

    folder = sweep_folder(options, plan)
    if s3_url := options.storage and options.storage.rstrip("/"):
        S3(s3_url).check()
    Sweep.claim(folder)
    with lock_folder(folder, "a sweep is still running here"):
        sweep = Sweep.begin(folder, plan, registry.submission, s3_url)
        print(f"Folder: {display_path(folder)}. If interrupted, repeat the command to resume.")
        for text in sweep.notes:
            note(text)
        if not sweep.is_finished:
            _run_with_tune(sweep, trials, registry, options.ray_address)
            if sweep.is_finished:
                sweep.delete_replay_data()
        if sweep.storage:
            sweep.download_runs(checkpoints=False)
            print(f"The checkpoints are in {sweep.storage}/runs")
    return report_results(sweep, registry, suggest_report=options.command != "study")


def report_results(sweep: Sweep, registry: PluginRegistry, suggest_report: bool = True) -> int:
    """Print the results, write `best.yaml`, and return the command's exit status."""
    print_report(sweep_report(sweep))
    if best := write_best_experiment(sweep, registry):
        print(f"Best trial: {display_path(best)}")
        if suggest_report:
            print(f"For figures: ./run.sh report {display_path(sweep.path)}")
    failed = any(each.results and each.results[-1].failure for each in sweep.trials.values())
    return int(failed or not sweep.is_finished)


def _run_with_tune(
    sweep: Sweep, trials: list[Experiment], registry: PluginRegistry, address: str | None
) -> None:
    from procgen_kit.sweeps.tuner import run_sweep

    cluster = address or describe_this_machine(sweep.plan, trials)
    log = sweep.path / "tune.log"
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ProgressDisplay() as display, redirected(log, log):
            display.show(None, "Running the sweep. Each run logs its progress in its own folder.")
            run_sweep(sweep, trials, registry, cluster, display.say)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if not sweep.is_finished:
        print(f"Tune left trials unfinished: see {display_path(log)}. Run again to resume.")


def _print_estimate(
    plan: SweepPlan, trials: list[Experiment], speed: int | None, registry: PluginRegistry
) -> None:
    nodes = [describe_this_machine(plan, trials)]
    packing = pack_runs(plan, nodes, gpu_memory_estimator(trials, registry, print))
    speeds = [speed] * len(trials) if speed else _measure_speeds(trials, registry, packing.cpus)
    hours = list(map(projected_hours, trials, speeds))
    total = sum(hours) * len(plan.pairs)
    basis = f"at {speed:,} steps/s" if speed else "from two short batches on this machine"
    print_report([runs_table(plan, hours), f"{packing}, on this machine."])
    wall_hours = total / packing.concurrent_runs
    print(f"Projected {basis}: {total:,.1f} hours of runs, in {wall_hours:,.1f} wall-clock hours.")
    if plan.sweep.method in ("asha", "bohb"):
        print("Trials that are stopped early take less time.")


def _measure_speeds(trials: list[Experiment], registry: PluginRegistry, cpus: int) -> list[float]:
    """Return each trial's steps per second. The first few are timed; the rest get their mean."""
    from procgen_kit.training.profile import estimate_speed

    try:
        timed = [estimate_speed(trial, registry, cpus) for trial in trials[:_MAX_TRIALS_TIMED]]
    except Exception as error:
        why = locate_error(error, registry.submission)
        raise Failure(f"The short run that measures the speed failed: {why}") from None
    return timed + [statistics.fmean(timed)] * (len(trials) - len(timed))
