"""TensorFlow is loaded only for an experiment that needs it, and then before RLlib.

RLlib looks for it once, on import, and would spend 20 s on that in every process.
"""

import importlib
import os
import sys
from pathlib import Path

from evaluator.documents.errors import InputError
from procgen_kit.install.extras import need_extra

SWITCH = "RLLIB_TEST_NO_TF_IMPORT"
VARIABLES = {
    "TF_USE_LEGACY_KERAS": "1",  # RLlib is written for Keras 2.
    "TF_ENABLE_ONEDNN_OPTS": "1",  # Off by default on many CPUs, at a third of the speed.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Or it takes the whole GPU at once.
}


def in_use() -> bool:
    return SWITCH not in os.environ


def use_tensorflow(submission: Path) -> None:
    """For this process, and for those that it starts."""
    if "ray.rllib" in sys.modules and not in_use():
        raise InputError(
            "RLlib has been loaded without TensorFlow, which this experiment needs. "
            "Name it first, or run it by itself."
        )
    need_extra("tensorflow", submission)
    os.environ.pop(SWITCH, None)
    for name, value in VARIABLES.items():
        os.environ.setdefault(name, value)
    if "tensorflow" not in sys.modules:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            # Its C++ greets on standard error, before it has read the level of its log.
            kept = os.dup(2)
            os.dup2(nowhere.fileno(), 2)
            try:
                importlib.import_module("tensorflow")
            finally:
                os.dup2(kept, 2)
                os.close(kept)
