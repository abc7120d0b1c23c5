"""Check that a model's torch and TensorFlow versions initialise, compute and learn the same.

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
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.libraries import use_tensorflow
from procgen_kit.plugins.scan import PluginKind, locate_error

_SIDES = {"torch": "torch", "tf": "tf2"}  # Maps a model name's suffix to its framework.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_experiment_to_check(parser)
    for side in _SIDES:
        parser.add_argument(
            f"--{side}",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="override a `config` key for this framework only; may be repeated",
        )


def run(options: argparse.Namespace) -> int:
    file = arguments.experiment_file(options)
    if file.name == "cpu.yaml" and not options.file:
        recipe, file = file.name, file.with_name("impala-baseline.yaml")
        note(f"{recipe}'s model has no TensorFlow version, so checking {file} instead.")
    _, name, document = read_experiment(file, options.experiment_name)
    registry = PluginRegistry(arguments.submission_folder(options))
    use_tensorflow(registry.submission)
    given = check_experiment(name, with_overrides(document, options.overrides), registry)
    in_torch, in_tf = (_variant(given, side, getattr(options, side), registry) for side in _SIDES)
    from procgen_kit.parity.comparison import ParityCheck

    print(f"{in_torch.config.model.custom_model} against {in_tf.config.model.custom_model}")
    try:
        findings = list(ParityCheck(in_torch, in_tf, registry).findings())
    except Exception as error:
        raise Failure(locate_error(error, registry.submission)) from None
    for each in findings:
        print(f"  {each.check:18} {'DIFFER' if each.differs else 'agree ':6}  {each.detail}")
    if differ := any(each.differs for each in findings):
        print("docs/tensorflow.md explains each option.")
    return int(differ)


def _variant(given: Experiment, side: str, sets: list[str], registry: PluginRegistry) -> Experiment:
    """Convert `given` to one framework. It uses RLlib's PPO, which both frameworks support."""
    shared = registry.load(PluginKind.ALGORITHM, "PPO").Settings.key_names()
    config = {key: value for key, value in given.resolved()["config"].items() if key in shared}
    config |= {"framework": _SIDES[side], "precision": "fp32", "micro_batch_size": None}
    model, model_name = config["model"], given.config.model.custom_model
    model["custom_model"] = re.sub(r"_(torch|tf)$", f"_{side}", model_name)
    if schema := declared_options(registry.load(PluginKind.MODEL, model_name)):
        # Pass on only the options that differ from their defaults.
        chosen = schema.model_validate(model["custom_model_config"])
        model["custom_model_config"] = chosen.model_dump(mode="json", exclude_defaults=True)
    document = Document({"run": "PPO", "env": given.env, "config": config}, f"the {side} side")
    overrides = [f"config.{each.removeprefix('config.')}" for each in sets]
    document = with_overrides(document, overrides)
    named = document.section("config", "model", "custom_model").data
    if side == "tf" and named == model_name and given.config.framework == "torch":
        hint = "Name it with --tf model.custom_model=NAME."
        raise InputError(f"cannot infer the TensorFlow version of {model_name}. {hint}")
    return check_experiment(given.name, document, registry)
