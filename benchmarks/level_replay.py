"""Measure what Prioritized Level Replay costs in training speed, on 200 levels.

    .venv/bin/python benchmarks/level_replay.py [--games leaper ...] [--batches 40]

Trains the fastest recipe with and without PLR, alternating batches. PLR's work is done once for
each episode, so it costs most where episodes are short. Exits with 1 if a cost is above 5%.
"""

import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

from wrappers import MAX_SHARE, build, timed_batch

from evaluator.scoring.statistics import Estimate
from procgen_kit.plugins.libraries import before_importing_ray

WARM_UP_BATCHES = 3


def speed_ratios(game: str, batches: int, outputs: Path) -> list[float]:
    """Return PLR's speed as a fraction of the speed on uniform levels, for each pair of batches."""
    shared = [f"config.env_config={{env_name: {game}, num_levels: 200}}", "config.seed=0"]
    uniform = build(shared, outputs, "cpu")
    replay = build([*shared, "config.level_sampler=plr"], outputs, "cpu")
    pairs = range(WARM_UP_BATCHES + batches)
    return [timed_batch(uniform) / timed_batch(replay) for _ in pairs][WARM_UP_BATCHES:]


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--games", nargs="+", default=["bigfish", "leaper"], metavar="GAME")
    parser.add_argument("--batches", type=int, default=40)
    options = parser.parse_args()
    before_importing_ray()
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for game in options.games:
            ratios = speed_ratios(game, options.batches, Path(scratch))
            cost = Estimate.of([1 - ratio for ratio in ratios])
            print(f"{game}: PLR costs {cost:.1%} of training speed (target: {MAX_SHARE:.0%}).")
            costs.append(cost.mean)
    return int(max(costs) > MAX_SHARE)


if __name__ == "__main__":
    sys.exit(main())
