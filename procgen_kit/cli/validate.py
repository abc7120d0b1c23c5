"""Validate an experiment file, and train it for a moment to check its plugins.

examples:
  procgen-kit validate experiments/smoke.yaml
  procgen-kit validate experiments/smoke.yaml --set config.lr=1e-4 --show
"""

import argparse

import yaml

from evaluator.rules.rules import TRACKS
from procgen_kit.cli import arguments
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.experiment.file import ExperimentFile, read_experiment, with_overrides
from procgen_kit.experiment.space import is_sweep
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.reports.sweeps import describe_plan
from procgen_kit.streams import print_to_stderr
from procgen_kit.sweeps.plan import make_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment_to_check(parser)
    parser.add_argument("--show", action="store_true", help="print all settings, with defaults")


def run(options: argparse.Namespace) -> int:
    paths = dict.fromkeys(arguments.experiment_file(options, track) for track in TRACKS)
    registry = PluginRegistry(arguments.submission_folder(options))
    for path in paths:
        _validate(read_experiment(path, options.experiment_name), registry, options)
    return 0


def _validate(file: ExperimentFile, registry: PluginRegistry, options: argparse.Namespace) -> None:
    _, name, document = file
    if is_sweep(document := with_overrides(document, options.overrides)):
        print(f"Valid. {describe_plan(make_plan(name, document, registry)[0])}")
        return
    experiment = check_experiment(name, document, registry)
    from procgen_kit.training.trial import check_trains

    for text in [*experiment.notes, *check_trains(experiment, registry, document.origin)]:
        note(text, say=print_to_stderr)
    if options.show:
        print(yaml.safe_dump({name: experiment.resolved()}, sort_keys=False), end="")
    else:
        print(f"Valid. {experiment}")
