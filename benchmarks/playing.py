"""Rollout's steps/s through the env server, beside those of the network's acting pass alone.

    .venv/bin/python benchmarks/playing.py [--games starpilot bigfish] [--episodes 256]

An untrained network plays as under the judge. Every few steps it stops, and the pass alone runs.
The tail is from when the first slot has played its share. Exits with 1 if starpilot misses.
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from contenders import ROOT, recipe_text, resolved
from limits import tuned_network
from marks import read_recipe
from torch import Tensor

from evaluator.games.settings import GameSettings
from evaluator.proxy.remote import RemoteSource
from evaluator.proxy.server_process import ServerProcess
from evaluator.proxy.terms import Terms
from evaluator.rules.ranges import GAMES
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.execution.hardware import prepare_process
from procgen_kit.learning.network import Columns, Network, count_rows
from procgen_kit.plugins.libraries import before_importing_ray
from procgen_kit.sampling.batched import BatchedProcgen
from procgen_kit.sampling.episodes import MAX_ROLLOUT_ENVS, play_episodes
from procgen_kit.sampling.make_env import EnvFactory, make_env

LEAST_RATIO, STEPS_A_TURN = 0.85, 4


@dataclass
class Spent:
    turns: int = 0
    rows: int = 0
    seconds: float = 0.0
    acting: float = 0.0

    @property
    def speed(self) -> float:
        return self.rows / self.seconds


class Stopwatch:
    """Stands between `play` and the network."""

    def __init__(self, network: Network) -> None:
        self.all_live, self.tail, self.alone = Spent(), Spent(), Spent()
        self._network, self._now = network, self.all_live

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        count = count_rows(inputs)
        self._now = self.all_live if count == MAX_ROLLOUT_ENVS else self.tail
        if self._now is self.all_live and self._now.turns % STEPS_A_TURN == 0:
            self._network.act(inputs)
            began = time.perf_counter()
            for _ in range(STEPS_A_TURN // 2):
                self.alone.rows += len(self._network.act(inputs)[1])
            self.alone.seconds += time.perf_counter() - began
        self._began = time.perf_counter()
        outputs = self._network.act(inputs)
        self._now.acting += time.perf_counter() - self._began
        self._now.rows += count
        return outputs

    def stepped(self, episodes_done: int) -> None:
        self._now.turns += 1
        self._now.seconds += time.perf_counter() - self._began


def measure(network: Network, game: str, episodes: int) -> Stopwatch:
    limits = {"steps": None, "seconds": 3600, "grace_seconds": 1, "max_envs": MAX_ROLLOUT_ENVS}
    given = {"phase": "rollout", "game": GameSettings(env_name=game), "episodes": episodes}
    terms, watch = Terms.model_validate({"seed": 0, **given, **limits}), Stopwatch(network)
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder, "socket"), terms, secret=0) as server,
        closing(RemoteSource(slots=MAX_ROLLOUT_ENVS, address=server.address)) as source,
    ):
        env = make_env(
            EnvFactory(BatchedProcgen),
            EnvConfig(env_name=game),
            source,
            MAX_ROLLOUT_ENVS,
            rollout=True,
        )
        seed = np.random.SeedSequence(0)
        play_episodes(env, source, watch.act, episodes, seed=seed, on_progress=watch.stepped)
    return watch


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    games = ["starpilot", "bigfish"]
    parser.add_argument("--games", nargs="+", default=games, choices=GAMES, metavar="GAME")
    parser.add_argument("--episodes", type=int, choices=range(64, 9999), default=256, metavar="N")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    sys.path.append(str(ROOT))  # `models` is never installed.
    before_importing_ray()
    facts, missed = resolved(options.set), False
    recipe = read_recipe(recipe_text(facts))
    prepare_process(recipe.threads, steady_shapes=False)
    network = tuned_network(recipe)
    for game in options.games:
        watch = measure(network, game, options.episodes)
        live, tail, ratio = watch.all_live, watch.tail, watch.all_live.speed / watch.alone.speed
        print(f"{game}, all live: {live.speed:,.0f} steps/s, {ratio:.3f} of the pass alone")
        if tail.turns:
            print(
                f"  its tail: {tail.seconds:.1f} s of {tail.seconds + live.seconds:.1f}, with "
                f"{tail.rows / tail.turns:.0f} slots live on average, {tail.speed:,.0f} of their "
                f"steps/s, and {tail.acting / tail.seconds:.0%} of the time in the network"
            )
        missed |= game == "starpilot" and ratio < LEAST_RATIO
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
