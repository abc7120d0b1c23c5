"""Compare steps/s through the env server with steps/s of an in-process engine.

    .venv/bin/python benchmarks/proxy.py [--games bigfish ...] [--rounds 15]

The two are timed alternately, and each game reports the median ratio over the rounds. Exits with 1
if the geometric mean over the games is below 0.9 with 64 envs, or below 0.5 with one env.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evaluator.games.engine import LocalSource
from evaluator.games.interface import Games
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import Terms
from evaluator.proxy.remote import RemoteSource
from evaluator.proxy.server_process import ServerProcess
from evaluator.rules.ranges import GAMES

TARGETS = {64: 0.9, 1: 0.5}
STEPS_PER_ROUND = 512


def steps_per_second(games: Games, actions: NDArray[np.int64]) -> float:
    start = time.perf_counter()
    for row in actions:
        games.step(row)
    return actions.size / (time.perf_counter() - start)


def compare(direct: Games, proxied: Games, rounds: int) -> NDArray[np.float64]:
    """Return the medians of the direct steps/s, the proxied steps/s, and their ratio."""
    rng = np.random.default_rng(0)
    envs = direct.count
    samples = []
    for _ in range(rounds + 1):
        actions = rng.integers(15, size=(STEPS_PER_ROUND // envs, envs))
        direct_rate, proxied_rate = (
            steps_per_second(direct, actions),
            steps_per_second(proxied, actions),
        )
        samples.append([direct_rate, proxied_rate, proxied_rate / direct_rate])
    return np.median(samples[1:], axis=0)


def measure(game: str, rounds: int) -> Iterator[NDArray[np.float64]]:
    settings = GameSettings(env_name=game)
    limits = {"steps": None, "episodes": None, "seconds": 3600, "grace_seconds": 1, "max_envs": 99}
    terms = Terms.model_validate({"phase": "train", "game": settings, "seed": 0, **limits})
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder, "socket"), terms, secret=0) as server,
        closing(LocalSource(np.random.SeedSequence(0))) as local,  # Same levels as the server.
        closing(RemoteSource(address=server.address)) as remote,
    ):
        for envs in TARGETS:
            yield compare(local.open(settings, envs), remote.open(settings, envs), rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES, choices=GAMES, metavar="GAME")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    ratios = []
    print(f"{'':10}", *(f"{envs:2} envs: direct, proxied, ratio" for envs in TARGETS), sep=" | ")
    for game in options.games:
        results = list(measure(game, options.rounds))
        cells = ["{:15,.0f} {:8,.0f} {:6.2f}".format(*result) for result in results]
        print(f"{game:10}", *cells, sep=" | ")
        ratios.append([ratio for *_, ratio in results])
    missed = False
    for (envs, target), column in zip(TARGETS.items(), np.transpose(ratios), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{envs:2} envs: mean ratio {mean:.2f}, lowest {min(column):.2f} (target: {target})")
        missed |= mean < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
