"""What a frame stack and reward shaping cost, as a share of training's time.

    .venv/bin/python benchmarks/wrappers.py [--batches 4] [--set config.rollout_fragment_length=32]

It trains the baseline with the wrappers and without, a batch of each in turn. Their own time is
clocked, above them less beneath them, and set against the whole batch without them: so the
network's wider input counts on neither side. Exits with 1 above 5%.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from procgen_kit.plugins.libraries import before_importing_ray

ROOT = Path(__file__).resolve().parents[1]
MOST = 0.05
WRAPPERS = (
    "config.wrappers=[scale_rewards, log_rewards, death_penalty, time_bonus, unchanged_penalty, "
    "curiosity, frame_stack: {frames: 4}]"
)


class Clock:
    """Sums the time that an env's `step` takes."""

    def __init__(self, env: Any) -> None:
        self.seconds, self._step = 0.0, env.step
        env.step = self._timed

    def _timed(self, actions: Any) -> Any:
        began = time.perf_counter()
        result = self._step(actions)
        self.seconds += time.perf_counter() - began
        return result


def built(overrides: list[str], outputs: Path) -> Any:
    from procgen_kit.experiment.file import read_experiment
    from procgen_kit.plugins.catalogue import PluginRegistry
    from procgen_kit.runs.spec import new_run
    from procgen_kit.training.launch import build_algorithm

    file = read_experiment(ROOT / "experiments/impala-baseline.yaml")
    return build_algorithm(new_run(file, overrides, outputs, PluginRegistry(ROOT)))


def timed_batch(algorithm: Any) -> float:
    began = time.perf_counter()
    algorithm.train()
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    before_importing_ray()
    with tempfile.TemporaryDirectory() as scratch:
        shared = ["config.env_config.env_name=starpilot", *options.set]
        plain = built([*shared, "config.wrappers=[]"], Path(scratch))
        wrapped = built([WRAPPERS, *shared], Path(scratch))
        engine = wrapped.env
        while hasattr(engine, "env"):
            engine = engine.env
        above, beneath = Clock(wrapped.env), Clock(engine)
        shares = []
        for batch in range(options.batches + 1):
            above.seconds = beneath.seconds = 0.0
            without, whole = timed_batch(plain), timed_batch(wrapped)
            own, steps = above.seconds - beneath.seconds, plain.settings.batch_size
            if batch:  # The first warms up.
                shares.append(own / without)
                print(
                    f"A step: {without / steps * 1e6:,.0f} µs with no wrappers; "
                    f"{whole / steps * 1e6:,.0f} with them, {own / steps * 1e6:.0f} of it in them"
                )
    share = sum(shares) / len(shares)
    print(
        f"The wrappers take {share:.1%} of the time of training without them (target: {MOST:.0%})."
    )
    return int(share > MOST)


if __name__ == "__main__":
    sys.exit(main())
