"""The environment variables that Ray and RLlib read on import. This module imports neither."""

import logging
import os
import sys
import warnings
from pathlib import Path

import procgen_kit
from procgen_kit.plugins import tensorflow

_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",  # So that what a plugin prints in a worker is shown at once.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # So that a plugin's relative paths start at the submission.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The kit writes its own metrics,
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # and saves on Ctrl-C.
}


def before_importing_ray(on_cluster: bool = False) -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if "tensorflow" not in sys.modules:  # Until an experiment asks for it.
        os.environ[tensorflow.SWITCH] = "1"
    if not on_cluster:  # Despite its name, this keeps Ray on the loopback address on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    logging.getLogger("ray.rllib.utils.framework").setLevel(logging.ERROR)
    logging.getLogger("ray.rllib.models.catalog").setLevel(logging.ERROR)  # Chides 2020's models.
    logging.getLogger("ray._common.deprecation").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(ray|gym|gymnasium|gym3)(\.|$)")


def worker_variables(submission: Path) -> dict[str, str]:
    """Workers must import this submission's files and this copy of the kit, before any other."""
    kit = Path(procgen_kit.__file__).parents[1]
    folders = [str(submission), str(kit), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    path = os.pathsep.join(filter(None, dict.fromkeys(folders)))
    wanted = _DEFAULTS | (tensorflow.VARIABLES if tensorflow.in_use() else {tensorflow.SWITCH: "1"})
    return {name: os.environ.get(name, value) for name, value in wanted.items()} | {
        "PYTHONPATH": path
    }
