"""Command-line flags kept for compatibility with the 2020 kit's `train.py` and `rollout.py`."""

import argparse
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.parser import parse_json
from evaluator.limits.capacity import usable_cpus
from procgen_kit.cli import arguments
from procgen_kit.notes import note

_NO_EFFECT = (
    *("--ray-memory", "--ray-object-store-memory", "--ray-redis-max-memory", "--upload-dir"),
    *("--resources-per-trial", "--max-failures", "--checkpoint-score-attr"),
)
_NO_EFFECT_SWITCHES = (
    *("-v", "-vv", "--eager", "--trace", "--queue-trials", "--no-ray-ui"),
    *("--checkpoint-at-end", "--sync-on-checkpoint"),
)
_SWEEP = "Use ./run.sh sweep with"
_REPLACED_IN_TRAINING = {
    "--num-samples": f"{_SWEEP} --seeds or --samples.",
    "--scheduler": f"{_SWEEP} --method.",
    "--scheduler-config": f"{_SWEEP} the experiment's `sweep` keys.",
    "--local-mode": "Use --debug.",
    "--ray-num-nodes": "Start a Ray cluster, and use --ray-address.",
    "--export-formats": "Read the weights with Checkpoint.open (docs/formats.md).",
}
_REPLACED_IN_ROLLOUT = {
    "--monitor": "Use --video-dir DIR.",
    "--save-info": "Steps have no info. --out FILE saves each episode's return and length.",
    "--use-shelve": "--out FILE saves each episode's return and length, as JSON.",
}
_EXPERIMENT_KEYS = ("run", "env", "stop", "config", "checkpoint_freq", "keep_checkpoints_num")


class _Replaced(argparse.Action):
    """Refuses a flag, and names what replaces it."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        parser.exit(InputError.exit_status, f"{flag} is from the 2020 kit. {self.const}\n")


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    group = _add_shared(parser, _REPLACED_IN_TRAINING)
    group.add_argument("--keep-checkpoints-num", type=arguments.positive, metavar="N")
    group.add_argument("--stop", metavar="JSON", help="the experiment's stopping conditions")
    group.add_argument("--checkpoint-freq", type=arguments.whole, metavar="N", help="in batches")
    group.add_argument("--torch", action="store_true", help="sets config.framework to torch")
    group.add_argument("--ray-num-cpus", type=arguments.positive, metavar="N", help="limit on CPUs")
    group.add_argument("--ray-num-gpus", type=arguments.whole, metavar="N", help="0 uses no GPU")
    for flag in _NO_EFFECT:
        group.add_argument(flag, metavar="X", help="no effect")
    for flag in _NO_EFFECT_SWITCHES:
        group.add_argument(flag, action="store_true", help="no effect")


def add_rollout_arguments(parser: argparse.ArgumentParser) -> None:
    group = _add_shared(parser, _REPLACED_IN_ROLLOUT)
    group.add_argument("--track-progress", action="store_true", help="no effect: always on")
    group.add_argument("--no-render", action="store_true", help="no effect: no window ever opens")


def apply_train_arguments(options: argparse.Namespace) -> None:
    """Convert the 2020 training flags in `options` to an experiment file and `--set` overrides."""
    flags = (*_NO_EFFECT, *_NO_EFFECT_SWITCHES)
    ignored = [flag for flag in flags if getattr(options, flag.lstrip("-").replace("-", "_"))]
    given = _experiment_from_flags(options)
    if options.file:  # As in 2020, a file defines the whole experiment, so these flags are ignored.
        ignored += [f"--{key.replace('_', '-')} (with -f)" for key in given]
    elif "run" in given:
        text = json.dumps({"default": given}, indent=2)
        name = f"flags-{hashlib.sha256(text.encode()).hexdigest()[:8]}.yaml"
        options.file = arguments.outputs_folder(options) / name
        options.file.parent.mkdir(parents=True, exist_ok=True)
        options.file.write_text(text)
    else:
        options.overrides = [*_as_overrides(given), *options.overrides]
    if options.torch:
        options.overrides += ["config.framework=torch"]
    if options.ray_num_gpus == 0:
        options.overrides += ["config.num_gpus=0"]
    if options.ray_num_cpus:
        os.sched_setaffinity(0, usable_cpus()[: options.ray_num_cpus])
    if ignored:
        upload_note = " Nothing is uploaded." if options.upload_dir else ""
        note(f"these flags have no effect: {', '.join(ignored)}.{upload_note}")


def apply_rollout_arguments(options: argparse.Namespace) -> None:
    given = _experiment_from_flags(options)
    given.pop("run", None)  # The checkpoint records which algorithm trained it.
    options.overrides = [*_as_overrides(given), *options.overrides]


def _add_shared(
    parser: argparse.ArgumentParser, replaced: dict[str, str]
) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("flags from the 2020 kit (see docs/from-2020.md)")
    group.add_argument("--run", metavar="NAME", help="the algorithm's registered name")
    group.add_argument("--env", metavar="NAME", help="the env's registered name")
    group.add_argument("--config", metavar="JSON", help="keys to set in the experiment's config")
    for flag, advice in replaced.items():
        group.add_argument(flag, action=_Replaced, nargs="?", const=advice, help=argparse.SUPPRESS)
    return group


def _experiment_from_flags(options: argparse.Namespace) -> dict[str, Any]:
    given = {key: v for key in _EXPERIMENT_KEYS if (v := getattr(options, key, None)) is not None}
    for key in given.keys() & {"stop", "config"}:
        given[key] = parse_json(given[key].encode(), f"--{key}").data
        if not isinstance(given[key], dict):
            raise InputError(f"--{key}: write a JSON object, as in '{{\"key\": 1}}'.")
    return given


def _as_overrides(data: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _as_overrides(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value)}"
