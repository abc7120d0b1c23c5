"""Estimate, in a minute or two, whether an experiment fits the rules' time and memory limits.

examples:
  procgen-kit fit
  procgen-kit fit experiments/mine.yaml --set config.num_epochs=6 --instance p3.2xlarge
"""

import argparse
import os
from dataclasses import replace
from functools import partial

from evaluator.limits.allocation import allocate_resources
from evaluator.rules.manifest import read_manifest
from evaluator.rules.rules import MAX_SECONDS
from procgen_kit.cli import arguments
from procgen_kit.cli.display import ProgressDisplay, print_report
from procgen_kit.cli.rules import add_rules, chosen_rules
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.file import with_overrides
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import locate_error

_SLOWEST_GAME = "config.env_config.env_name=bossfight"  # The slowest to render.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment_to_check(parser)
    parser.add_argument(
        "--seconds",
        type=lambda text: arguments.whole(text, least=1, most=MAX_SECONDS),
        default=25,
        metavar="N",
        help="how many seconds of training to measure (default: 25)",
    )
    add_rules(parser, "instance", "steps", "train_time", "episodes", "rollout_time")


def run(options: argparse.Namespace) -> int:
    submission = arguments.submission_folder(options)
    # Ignore the manifest's `debug` flag: check against the full limits, not those of a quick run.
    rules = chosen_rules(options, read_manifest(submission).model_copy(update={"debug": False}))
    file = arguments.chosen_experiment(options, rules.track)
    document = with_overrides(file.document, [*options.overrides, _SLOWEST_GAME])
    registry = PluginRegistry(submission)

    with ProgressDisplay() as display, allocate_resources(rules.instance, jobs=1) as allocation:
        display.show(None, f"Checking {file.path} and loading its plugins", topic="checking")
        os.environ |= allocation.variables()  # Set these before torch is imported.
        os.sched_setaffinity(0, allocation.cpus)
        experiment = check_experiment(file.name, document, registry)
        for text in experiment.notes:  # One of them gives the size of DQN's full replay buffer.
            note(text, display.say)
        from procgen_kit.learning.execution.gpu_check import choose_gpu_share
        from procgen_kit.reports.fit import fit_report
        from procgen_kit.training.gpu_costs import GpuCosts, count_gpu_costs
        from procgen_kit.training.profile import count_costs, measure_training

        uses_gpu = allocation.card and choose_gpu_share(experiment.config)
        show = partial(display.show, None)
        measured = measure_training(experiment, submission, allocation, options.seconds, show)
        display.show(None, "Counting FLOPs, and timing the envs", topic="counting")
        costs = count_costs(experiment, registry, options.seconds / 6)
        gpu_costs: GpuCosts | str = "FLOPs can be counted only in PyTorch."
        if rules.instance.gpu and costs.acting_flops:
            display.show(None, "Counting GPU operations and memory", topic="counting for a GPU")
            try:
                gpu_costs = count_gpu_costs(experiment, registry, costs)
            except Exception as error:
                gpu_costs = f"a batch with fewer envs failed: {locate_error(error, submission)}"
    host = "{cpus} vCPUs of {cpu}".format(**allocation.hardware())
    card = allocation.card
    if card and uses_gpu:
        host += f", {card.name}"
    else:
        host += f", without its {card.name}" if card else ", no GPU"
        measured = replace(measured, peak_gpu_memory=None)
    print_report(fit_report(rules, measured, costs, gpu_costs, host))
    return 0
