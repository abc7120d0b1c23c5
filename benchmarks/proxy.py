"""Steps/s through the env server, beside the engine's in the same process.

    .venv/bin/python benchmarks/proxy.py [--games bigfish ...] [--rounds 15]

The two take turns, and each game's figure is the median of the turns' ratios. Exits with 1 if the
geometric mean over the games misses a target.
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
from evaluator.proxy.remote import RemoteSource
from evaluator.proxy.server_process import ServerProcess
from evaluator.proxy.terms import Terms
from evaluator.rules.ranges import GAMES

TARGETS = {64: 0.9, 1: 0.5}
STEPS_A_TURN = 512


def speed(games: Games, actions: NDArray[np.int64]) -> float:
    began = time.perf_counter()
    for row in actions:
        games.step(row)
    return actions.size / (time.perf_counter() - began)


def compared(direct: Games, proxied: Games, rounds: int) -> NDArray[np.float64]:
    """The medians of each one's steps/s, and of their ratio."""
    rng, envs, turns = np.random.default_rng(0), direct.count, []
    for _ in range(rounds + 1):
        actions = rng.integers(15, size=(STEPS_A_TURN // envs, envs))
        near, far = speed(direct, actions), speed(proxied, actions)
        turns.append([near, far, far / near])
    return np.median(turns[1:], axis=0)


def measure(game: str, rounds: int) -> Iterator[NDArray[np.float64]]:
    settings = GameSettings(env_name=game)
    limits = {"steps": None, "episodes": None, "seconds": 3600, "grace_seconds": 1, "max_envs": 99}
    terms = Terms.model_validate({"phase": "train", "game": settings, "seed": 0, **limits})
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder, "socket"), terms, secret=0) as server,
        closing(LocalSource(np.random.SeedSequence(0))) as local,  # The same levels.
        closing(RemoteSource(address=server.address)) as remote,
    ):
        for envs in TARGETS:
            yield compared(local.open(settings, envs), remote.open(settings, envs), rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES, choices=GAMES, metavar="GAME")
    parser.add_argument("--rounds", type=int, default=15)
    options, ratios = parser.parse_args(), []
    print(f"{'':10}", *(f"{envs:2} envs: direct, proxied, ratio" for envs in TARGETS), sep=" | ")
    for game in options.games:
        found = list(measure(game, options.rounds))
        print(
            f"{game:10}", *("{:15,.0f} {:8,.0f} {:6.2f}".format(*each) for each in found), sep=" | "
        )
        ratios.append([ratio for *_, ratio in found])
    missed = False
    for (envs, target), column in zip(TARGETS.items(), np.transpose(ratios), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{envs:2} envs: mean ratio {mean:.2f}, least {min(column):.2f} (target: {target})")
        missed |= mean < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
