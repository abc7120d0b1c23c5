"""The flags of 2020's `train.py` and `rollout.py`."""

import argparse
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.documents.parser import parse_json
from procgen_kit.cli import arguments

_NO_EFFECT = ("--ray-memory", "--ray-object-store-memory", "--upload-dir")
_IDLE_SWITCHES = ("-v", "-vv", "--eager")
_DEFINING = ("run", "env", "stop", "config", "checkpoint_freq")


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    group = _add_shared(parser)
    group.add_argument("--stop", metavar="JSON", help="the experiment's stop")
    group.add_argument("--checkpoint-freq", type=arguments.whole, metavar="N", help="in batches")
    group.add_argument("--torch", action="store_true", help="sets config.framework to torch")
    group.add_argument("--ray-num-cpus", type=arguments.positive, metavar="N", help="use at most N")
    group.add_argument("--ray-num-gpus", type=arguments.whole, metavar="N", help="0 uses no GPU")
    for flag in _NO_EFFECT:
        group.add_argument(flag, metavar="X", help="no effect")
    for flag in _IDLE_SWITCHES:
        group.add_argument(flag, action="store_true", help="no effect")


def add_rollout_arguments(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser).add_argument(
        "--no-render", action="store_true", help="no window opens anyway"
    )


def apply_train_arguments(options: argparse.Namespace) -> None:
    """Turn them into a file and overrides."""
    idle = [
        f
        for f in (*_NO_EFFECT, *_IDLE_SWITCHES)
        if getattr(options, f.lstrip("-").replace("-", "_"))
    ]
    given = _defined(options)
    if options.file:  # As in 2020, where a file was the whole experiment.
        idle += [f"--{key.replace('_', '-')} beside -f" for key in given]
    elif "run" in given:
        text = json.dumps({"default": given}, indent=2)
        name = f"flags-{hashlib.sha256(text.encode()).hexdigest()[:8]}.yaml"
        options.file = arguments.outputs_folder(options) / name
        options.file.parent.mkdir(parents=True, exist_ok=True)
        options.file.write_text(text)
    else:
        options.overrides = [*_as_overrides(given), *options.overrides]
    options.overrides += ["config.framework=torch"] * options.torch
    options.overrides += ["config.num_gpus=0"] * (options.ray_num_gpus == 0)
    if options.ray_num_cpus:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.ray_num_cpus])
    if idle:
        kept = " Nothing is uploaded." * bool(options.upload_dir)
        print(f"Note: these flags have no effect: {', '.join(idle)}.{kept}")


def apply_rollout_arguments(options: argparse.Namespace) -> None:
    given = _defined(options)
    given.pop("run", None)  # The checkpoint knows its own.
    options.overrides = [*_as_overrides(given), *options.overrides]


def _add_shared(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("from 2020 (see docs/from-2020.md)")
    group.add_argument("--run", metavar="NAME", help="the algorithm")
    group.add_argument("--env", metavar="NAME", help="the env")
    group.add_argument("--config", metavar="JSON", help="keys for the experiment's config")
    return group


def _defined(options: argparse.Namespace) -> dict[str, Any]:
    given = {key: v for key in _DEFINING if (v := getattr(options, key, None)) is not None}
    for key in given.keys() & {"stop", "config"}:
        given[key] = parse_json(given[key].encode(), f"--{key}").data
        if not isinstance(given[key], dict):
            raise InputError(f"--{key}: write a JSON object, as in '{{\"key\": 1}}'.")
    return given


def _as_overrides(data: dict[str, Any], above: str = "") -> Iterator[str]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _as_overrides(value, f"{above}{key}.")
        else:
            yield f"{above}{key}={json.dumps(value)}"
