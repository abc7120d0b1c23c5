"""The flags that choose and change the rules."""

import argparse
from typing import Any

from evaluator.documents.parser import parse_yaml
from evaluator.rules.manifest import MANIFEST, Manifest
from evaluator.rules.rules import CPU_INSTANCE, Rules, load_rules

_FLAGS = {
    "games": ("GAMES", "names, with commas between (default: all 16)"),
    "track": ("TRACK", "sample-efficiency (the default) or generalization"),
    "seeds": ("N", "how many runs of each game (default: 1)"),
    "instance": ("NAME", "g4dn.xlarge (the default), m5.xlarge or p3.2xlarge"),
    "steps": ("N", "the limit on training's steps"),
    "train_time": ("TIME", "the limit on training's time, as in 600, 30m or 2h"),
    "episodes": ("N", "how many a rollout plays"),
    "rollout_time": ("TIME", "the limit on a rollout's time"),
}


def add_rules(parser: argparse.ArgumentParser, *keys: str) -> None:
    """`--preset`, and a flag for each of `keys`, or for all."""
    group = parser.add_argument_group("rules")
    group.add_argument(
        "--preset",
        metavar="NAME",
        help="full (the default), smoke, or a YAML file that extends one",
    )
    for key in keys or _FLAGS:
        metavar, text = _FLAGS[key]
        group.add_argument(_flag(key), metavar=metavar, help=text)


def chosen_rules(options: argparse.Namespace, manifest: Manifest) -> Rules:
    flags: dict[str, tuple[Any, str]] = {}
    preset = options.preset or ("smoke" if manifest.debug else "full")
    if not manifest.gpu and load_rules(preset).instance == load_rules("full").instance:
        flags["instance"] = (CPU_INSTANCE, MANIFEST)
    for key in _FLAGS:
        if (given := getattr(options, key, None)) is not None:
            place = f"{_flag(key)} {given}"
            flags[key] = (parse_yaml(given, place).data, place)
    return load_rules(preset, flags)


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
