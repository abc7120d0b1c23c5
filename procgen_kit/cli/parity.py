"""Check that a model's torch and TensorFlow versions start, compute and learn alike.

examples:
  procgen-kit parity
  procgen-kit parity --torch model.custom_model_config.padding=symmetric
  procgen-kit parity experiments/mine.yaml --tf model.custom_model=my_keras_net
"""

import argparse
import re

from evaluator.documents.document import Document
from evaluator.documents.errors import Failure, InputError
from procgen_kit.cli import arguments
from procgen_kit.experiment.experiment import Experiment, check_experiment
from procgen_kit.experiment.file import read_experiment, with_overrides
from procgen_kit.experiment.options import declared_options
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.libraries import use_tensorflow
from procgen_kit.plugins.scan import PluginKind, locate_error

_SIDES = {"torch": "torch", "tf": "tf2"}  # A model's suffix, and its framework.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment_to_check(parser)
    for side in _SIDES:
        parser.add_argument(
            f"--{side}",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="change one of config's keys on this side only; may be repeated",
        )


def run(options: argparse.Namespace) -> int:
    file = arguments.experiment_file(options)
    if file.name == "quick.yaml" and not options.file:
        file = file.with_name("impala-baseline.yaml")
        print(f"Note: quick's network has no twin in TensorFlow, so this checks {file}.")
    _, name, document = read_experiment(file, options.experiment_name)
    registry = PluginRegistry(arguments.submission_folder(options))
    use_tensorflow(registry.submission)
    given = check_experiment(name, with_overrides(document, options.overrides), registry)
    in_torch, in_tf = (_side(given, side, getattr(options, side), registry) for side in _SIDES)
    from procgen_kit.parity.comparison import Comparison

    print(f"{in_torch.config.model.custom_model} against {in_tf.config.model.custom_model}")
    try:
        findings = list(Comparison(in_torch, in_tf, registry).findings())
    except Exception as error:
        raise Failure(locate_error(error, registry.submission)) from None
    for each in findings:
        print(f"  {each.check:18} {'DIFFER' if each.differs else 'agree ':6}  {each.detail}")
    if differ := any(each.differs for each in findings):
        print("docs/tensorflow.md explains each option.")
    return int(differ)


def _side(given: Experiment, side: str, changes: list[str], registry: PluginRegistry) -> Experiment:
    """The experiment's model and update, under RLlib's PPO, which both frameworks have."""
    shared = registry.load(PluginKind.ALGORITHM, "PPO").Settings.key_names()
    config = {key: value for key, value in given.resolved()["config"].items() if key in shared}
    config |= {"framework": _SIDES[side], "precision": "fp32", "micro_batch_size": None}
    model, declared = config["model"], given.config.model.custom_model
    model["custom_model"] = re.sub(r"_(torch|tf)$", f"_{side}", declared)
    if kind := declared_options(
        registry.load(PluginKind.MODEL, declared)
    ):  # Only what was changed.
        chosen = kind.model_validate(model["custom_model_config"])
        model["custom_model_config"] = chosen.model_dump(mode="json", exclude_defaults=True)
    document = Document({"run": "PPO", "env": given.env, "config": config}, f"the {side} side")
    document = with_overrides(
        document, [f"config.{each.removeprefix('config.')}" for each in changes]
    )
    named = document.section("config", "model", "custom_model").data
    if side == "tf" and named == declared and given.config.framework == "torch":
        raise InputError(f"{declared} has no twin by name. Add --tf model.custom_model=NAME.")
    return check_experiment(given.name, document, registry)
