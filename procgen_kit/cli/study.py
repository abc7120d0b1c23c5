"""Run the generalization protocol of Procgen papers, and make its figures and tables.

examples:
  procgen-kit study experiments/impala-baseline.yaml --dry-run
  procgen-kit study experiments/cpu.yaml --games bigfish,leaper --steps 2e6 --seeds 1 \\
      --compare uniform --compare PLR config.level_sampler=plr
"""

import argparse
import math
from contextlib import suppress
from typing import Any

from evaluator.documents.document import Document, Keys
from evaluator.documents.text import display_path
from procgen_kit.cli import arguments, report, sweep
from procgen_kit.experiment.experiment import RolloutSettings
from procgen_kit.experiment.file import with_overrides
from procgen_kit.experiment.settings import parse_games
from procgen_kit.experiment.space import is_search_space
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.runs.folder import dated_names

_ORIGIN = "the study's protocol"
_TEST_INTERVAL = ("config", "evaluation_interval_steps")
_SWEEP_DEFAULTS = {"games": "all", "seeds": 3, "episodes": 1000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, arguments.positive
    add("--steps", type=positive, default=25_000_000, metavar="N", help="per run (default: 25e6)")
    add(
        "--levels",
        type=arguments.whole,
        default=200,
        metavar="N",
        help="training levels; 0 is all levels (default: 200)",
    )
    add("--tests", type=positive, default=25, metavar="N", help="tests in each run (default: 25)")
    sweep.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    registry = PluginRegistry(arguments.submission_folder(options))
    plan, trials = sweep.chosen_plan(options, registry, lambda d: with_protocol(d, options))
    folder = options.out = sweep.sweep_folder(options, plan)  # Before the code can be edited.
    status = sweep.run_plan(options, plan, trials, registry)
    if status or options.dry_run:
        return status
    out = next(path for path in dated_names(folder / "reports", "report") if not path.exists())
    page = report.make_report([folder], out, plan.name)
    print(f"Figures and tables: {display_path(page)}")
    return 0


def with_protocol(document: Document, options: argparse.Namespace) -> Document:
    """Apply the protocol of Cobbe et al. (2020), and say which of the file's values it replaces."""
    game = ("config", "env_config")
    protocol: dict[Keys, Any] = {
        (*game, "distribution_mode"): "easy",
        (*game, "num_levels"): options.levels,
        (*game, "start_level"): 0,
        ("stop", "timesteps_total"): options.steps,
        **{("stop", key): None for key in ("time_total_s", "training_iteration")},
        ("stop", "episode_reward_mean"): None,
        ("config", "evaluation_interval"): None,
        _TEST_INTERVAL: max(1, options.steps // options.tests),
        **{("rollout", key): value for key, value in RolloutSettings()},
    }
    replaced = []
    for keys, value in protocol.items():
        given = document.section(*keys).data
        if is_search_space(given):  # The study is about this key.
            continue
        if given is not None and given != value and str(given) != str(value):
            replaced.append(f"{'.'.join(keys)} ({given} → {'none' if value is None else value})")
        document = document.replacing(keys, value, _ORIGIN)
    if replaced:
        note(f"the protocol replaces {', '.join(replaced)}. --set overrides the protocol.")
    with_flags = with_overrides(document, options.overrides)
    steps = with_flags.section("stop", "timesteps_total").data
    if isinstance(steps, int | float) and 0 < steps < math.inf:  # `--set` may have changed it.
        document = document.replacing(_TEST_INTERVAL, max(1, int(steps // options.tests)), _ORIGIN)
    defaults = dict(_SWEEP_DEFAULTS)
    with suppress(ValueError, TypeError):  # The plan reports a bad name.
        if len(parse_games(document.section(*game, "env_name").data)) > 1:
            del defaults["games"]  # The experiment is about one agent on these games.
    for key, value in defaults.items():
        if document.section("sweep", key).data is None:
            document = document.replacing(["sweep", key], value, _ORIGIN)
    return document
