"""Compare a rollout's steps/s through the env server with the network's forward pass alone.

    .venv/bin/python benchmarks/playing.py [--games starpilot bigfish] [--episodes 256]

An untrained network plays as under the judge, pausing every few steps to time the forward pass. The
"tail" begins when the first env finishes its episodes. Exits with 1 if starpilot's ratio is < 0.85.
"""

import sys
import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from limits import build_network
from programs import ROOT, recipe_json, resolve_setup
from progress_log import parse_recipe
from torch import Tensor

from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import Terms
from evaluator.proxy.remote import RemoteSource
from evaluator.proxy.server_process import ServerProcess
from evaluator.rules.ranges import GAMES
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.learning.columns import count_rows
from procgen_kit.learning.execution.hardware import prepare_process
from procgen_kit.learning.network import Columns, Network
from procgen_kit.plugins.libraries import before_importing_ray
from procgen_kit.sampling.batched import BatchedProcgen
from procgen_kit.sampling.episodes import ROLLOUT_ENVS, play_episodes
from procgen_kit.sampling.make_env import EnvFactory, make_env

MIN_RATIO = 0.85
STEPS_PER_TURN = 4


@dataclass
class Timing:
    calls: int = 0
    rows: int = 0
    seconds: float = 0.0
    acting: float = 0.0

    @property
    def speed(self) -> float:
        return self.rows / self.seconds


class Stopwatch:
    """Wraps the network's `act` to time it while `play_episodes` runs."""

    def __init__(self, network: Network) -> None:
        self.all_live, self.tail, self.alone = Timing(), Timing(), Timing()
        self._network, self._phase = network, self.all_live

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        count = count_rows(inputs)
        self._phase = self.all_live if count == ROLLOUT_ENVS else self.tail
        if self._phase is self.all_live and self._phase.calls % STEPS_PER_TURN == 0:
            self._network.act(inputs)
            began = time.perf_counter()
            for _ in range(STEPS_PER_TURN // 2):
                self.alone.rows += len(self._network.act(inputs)[1])
            self.alone.seconds += time.perf_counter() - began
        self._began = time.perf_counter()
        outputs = self._network.act(inputs)
        self._phase.acting += time.perf_counter() - self._began
        self._phase.rows += count
        return outputs

    def on_step(self, episodes_done: int) -> None:
        self._phase.calls += 1
        self._phase.seconds += time.perf_counter() - self._began


def measure(network: Network, game: str, episodes: int) -> Stopwatch:
    limits = {"steps": None, "seconds": 3600, "grace_seconds": 1, "max_envs": ROLLOUT_ENVS}
    given = {"phase": "rollout", "game": GameSettings(env_name=game), "episodes": episodes}
    terms = Terms.model_validate({"seed": 0, **given, **limits})
    timer = Stopwatch(network)
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder, "socket"), terms, secret=0) as server,
        closing(RemoteSource(slots=ROLLOUT_ENVS, address=server.address)) as source,
    ):
        config = EnvConfig(env_name=game)
        env = make_env(EnvFactory(BatchedProcgen), config, source, ROLLOUT_ENVS, rollout=True)
        seed = np.random.SeedSequence(0)
        play_episodes(env, source, timer.act, episodes, seed=seed, on_progress=timer.on_step)
    return timer


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    games = ["starpilot", "bigfish"]
    parser.add_argument("--games", nargs="+", default=games, choices=GAMES, metavar="GAME")
    parser.add_argument("--episodes", type=int, choices=range(64, 9999), default=256, metavar="N")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    sys.path.append(str(ROOT))  # `models` is never installed.
    before_importing_ray()
    setup, missed = resolve_setup(options.set), False
    recipe = parse_recipe(recipe_json(setup))
    prepare_process(recipe.threads, steady_shapes=False)
    network = build_network(recipe)
    for game in options.games:
        timer = measure(network, game, options.episodes)
        live, tail = timer.all_live, timer.tail
        ratio = live.speed / timer.alone.speed
        print(f"{game}, all envs active: {live.speed:,.0f} steps/s, {ratio:.3f} × network alone")
        if tail.calls:
            print(
                f"  tail: {tail.seconds:.1f} s of {tail.seconds + live.seconds:.1f}, with "
                f"{tail.rows / tail.calls:.0f} envs active on average, {tail.speed:,.0f} "
                f"steps/s, and {tail.acting / tail.seconds:.0%} of the time in the network"
            )
        missed |= game == "starpilot" and ratio < MIN_RATIO
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
