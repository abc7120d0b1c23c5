"""A step of `run.sh --setup`: install TensorFlow if the default experiment needs it."""

import argparse
import sys

from evaluator.documents.errors import Failure, InputError
from procgen_kit.cli import arguments
from procgen_kit.experiment.framework import framework_of
from procgen_kit.experiment.legacy import Translation
from procgen_kit.install.environment import require_extra
from procgen_kit.plugins.catalogue import PluginRegistry


def main() -> int:
    options = argparse.Namespace(submission=None, file=None, experiment_name=None)
    try:
        registry = PluginRegistry(arguments.submission_folder(options))
        document = Translation(arguments.chosen_experiment(options).document).document
        framework = framework_of(document, registry)
    except InputError:  # Set-up still succeeds. Training will report the error.
        return 0
    try:
        if framework == "tf2":
            require_extra("tensorflow", registry.submission)
    except Failure as failure:
        print(failure, file=sys.stderr)
        return failure.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
