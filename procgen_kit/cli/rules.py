"""The command-line flags that choose a rules preset and override individual rules."""

import argparse
from typing import Any

from evaluator.documents.parser import parse_yaml
from evaluator.rules.manifest import MANIFEST, Manifest
from evaluator.rules.rules import CPU_INSTANCE, Rules, load_rules

_RULE_FLAGS = {
    "games": ("GAMES", "comma-separated game names (default: all 16)"),
    "track": ("TRACK", "sample-efficiency (the default) or generalization"),
    "seeds": ("N", "number of training runs per game (default: 1)"),
    "first_seed": ("N", "the first of those runs' seeds (default: 0)"),
    "instance": ("NAME", "g4dn.xlarge (the default), m5.xlarge or p3.2xlarge"),
    "steps": ("N", "maximum env steps in training"),
    "train_time": ("TIME", "training time limit, such as 600 (seconds), 30m or 2h"),
    "episodes": ("N", "number of episodes in each rollout"),
    "rollout_time": ("TIME", "time limit of each rollout"),
}


def add_rules(
    parser: argparse.ArgumentParser, *keys: str, default_preset: str = "full", **help_texts: str
) -> None:
    """Add `--preset`, and a flag for each rule in `keys` (by default, every rule with a flag)."""
    group = parser.add_argument_group("rules")
    preset_help = f"full, smoke, or a YAML file that extends a preset (default: {default_preset})"
    group.add_argument("--preset", metavar="NAME", help=preset_help)
    for key in keys or _RULE_FLAGS:
        metavar, text = _RULE_FLAGS[key]
        group.add_argument(_flag(key), metavar=metavar, help=help_texts.get(key, text))


def chosen_rules(options: argparse.Namespace, manifest: Manifest, **defaults: Any) -> Rules:
    flags: dict[str, tuple[Any, str]] = {}
    preset = options.preset or ("smoke" if manifest.debug else "full")
    if not manifest.gpu and load_rules(preset).instance == load_rules("full").instance:
        flags["instance"] = (CPU_INSTANCE, MANIFEST)
    for key in _RULE_FLAGS:
        if (given := getattr(options, key, None)) is not None:
            place = f"{_flag(key)} {given}"
            flags[key] = (parse_yaml(given, place).data, place)
    return load_rules(preset, flags, defaults)


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
