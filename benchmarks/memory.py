"""Whether training's memory grows: over a long run, and with ten times the envs.

    .venv/bin/python benchmarks/memory.py long [--batches 36] [--set config.seed=0]
    .venv/bin/python benchmarks/memory.py wide

It counts the memory that no file backs, in all processes. Exits with 1 if a target is missed.
"""

import argparse
import math
import sys

from contenders import Field
from racing import KitContender

from evaluator.games.interface import FRAME_SHAPE
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import Progress

MOST_DRIFT = 1.03


def peak(kit: KitContender, since: float = 0.0) -> float:
    return max(each.anonymous for each in kit.memory if each.time >= since)


def long(field: Field, batches: int) -> bool:
    kit = field.kit()
    peaks: list[float] = []
    print("steps, peak GB in that batch, mean return")
    while len(peaks) < batches:
        kit.take_turn(2)
        for row in read_metrics(kit.run.path)[len(peaks) :]:
            peaks.append(peak(kit, kit.marks()[len(peaks)].time))
            print(f"{row['timesteps_total']:9,} {peaks[-1]:.3f}", row["episode_reward_mean"])
    tenth = math.ceil(batches / 10)
    drift = max(peaks) / max(peaks[:tenth])
    print(f"The whole run's peak is {drift:.3f} of its first tenth's (target: {MOST_DRIFT}).")
    return drift <= MOST_DRIFT


def wide(field: Field) -> bool:
    config, peaks = field.facts["experiment"]["config"], []
    envs = config["num_envs_per_env_runner"]
    for count in (envs, 10 * envs):
        kit = field.kit(f"{count} envs", f"config.num_envs_per_env_runner={count}")
        while Progress.read(kit.run).phase != "learning":
            kit.take_turn(1)
        for _ in range(10):
            kit.take_turn(1)
        kit.close()
        peaks.append(peak(kit))
    frames = envs * config["rollout_fragment_length"] * math.prod(FRAME_SHAPE) / 1e9
    more = peaks[1] - peaks[0]
    print(f"{peaks[0]:.2f} GB with {envs} envs, and {peaks[1]:.2f} GB with {10 * envs}.")
    print(f"Of the {more:.2f} GB more, the batch's frames are {9 * frames:.2f} GB.")
    return more <= 9 * frames * 1.1  # The tenth is for its other columns, and the games themselves.


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("which", choices=["long", "wide"])
    parser.add_argument("--batches", type=int, default=36)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with Field(options.set) as field:
        return int(not (long(field, options.batches) if options.which == "long" else wide(field)))


if __name__ == "__main__":
    sys.exit(main())
