"""Say, in a minute or two, whether an experiment will fit the rules' time and memory.

examples:
  procgen-kit fit
  procgen-kit fit experiments/mine.yaml --set config.num_epochs=6 --instance p3.2xlarge
"""

import argparse
import os
from pathlib import Path

from evaluator.limits.seat import take_seat
from evaluator.rules.manifest import read_manifest
from procgen_kit.cli import arguments
from procgen_kit.cli.display import Display, print_report
from procgen_kit.cli.rules import add_rules, chosen_rules
from procgen_kit.experiment.experiment import check
from procgen_kit.experiment.file import read_experiment, with_overrides
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.runs.starting import Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment_to_check(parser)
    parser.add_argument(
        "--seconds",
        type=arguments.positive,
        default=25,
        metavar="N",
        help="how long to time learning for (default: 25)",
    )
    add_rules(parser, "instance", "steps", "train_time", "episodes", "rollout_time")


def run(options: argparse.Namespace) -> int:
    submission = arguments.submission_folder(options)
    # `debug` asks the judge for a quick run, and says nothing of the limits to fit.
    rules = chosen_rules(options, read_manifest(submission).model_copy(update={"debug": False}))
    file, catalogue = arguments.experiment_file(options), Catalogue(submission)
    name, document = read_experiment(file, options.experiment_name)
    request = Request(file, options.experiment_name, options.overrides, outputs=Path())

    with Display() as display, take_seat(rules.instance, jobs=1) as seat:
        display.show(None, f"Checking {file} and loading its plugins", topic="checking")
        os.environ |= seat.variables()  # Before torch reads them.
        os.sched_setaffinity(0, seat.cpus)
        experiment = check(name, with_overrides(document, options.overrides), catalogue)
        from procgen_kit.reports.fit import fit_report
        from procgen_kit.rllib.probing import count_costs, trial_run

        trial = trial_run(
            request, submission, seat, options.seconds, lambda line: display.show(None, line)
        )
        display.show(None, "Counting its arithmetic, and timing its play", topic="counting")
        counted = count_costs(request, catalogue, options.seconds / 6)
    host = "{cpus} vCPUs of {cpu}".format(**seat.hardware())
    host += f", {seat.card.name}" if seat.card else ", no GPU"
    print_report(fit_report(rules, trial, counted, experiment.config.num_envs_per_env_runner, host))
    return 0
