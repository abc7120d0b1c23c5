"""Measure the cost of a frame stack and reward shaping, as a share of training time.

    .venv/bin/python benchmarks/wrappers.py [--batches 4] [--set config.rollout_fragment_length=32]

Trains the baseline with and without the wrappers, alternating batches. The wrappers' time is the
outermost `step` minus the engine's `step`. It is divided by the time of a batch without wrappers,
so the cost of the network's wider input is not counted. Exits with 1 if the share is above 5%.
"""

import sys
import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path
from typing import Any

from procgen_kit.plugins.libraries import before_importing_ray

ROOT = Path(__file__).resolve().parents[1]
MAX_SHARE = 0.05
WRAPPERS = (
    "config.wrappers=[scale_rewards, log_rewards, death_penalty, time_bonus, unchanged_penalty, "
    "curiosity, frame_stack: {frames: 4}]"
)


class StepTimer:
    """Sums the time that an env's `step` takes."""

    def __init__(self, env: Any) -> None:
        self.seconds, self._step = 0.0, env.step
        env.step = self._timed

    def _timed(self, actions: Any) -> Any:
        began = time.perf_counter()
        result = self._step(actions)
        self.seconds += time.perf_counter() - began
        return result


def build(overrides: list[str], outputs: Path, experiment: str = "impala-baseline") -> Any:
    from procgen_kit.experiment.file import read_experiment
    from procgen_kit.plugins.catalogue import PluginRegistry
    from procgen_kit.runs.spec import new_run
    from procgen_kit.training.run import TrainingRun

    file = read_experiment(ROOT / f"experiments/{experiment}.yaml")
    return TrainingRun(new_run(file, overrides, outputs, PluginRegistry(ROOT)))


def timed_batch(run: Any) -> float:
    from procgen_kit.training.loop import train_batch

    began = time.perf_counter()
    train_batch(run)
    return time.perf_counter() - began


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    before_importing_ray()
    with tempfile.TemporaryDirectory() as scratch:
        shared = ["config.env_config.env_name=starpilot", *options.set]
        plain = build([*shared, "config.wrappers=[]"], Path(scratch))
        wrapped = build([WRAPPERS, *shared], Path(scratch))
        engine = wrapped.envs.env
        while hasattr(engine, "env"):
            engine = engine.env
        outer, inner = StepTimer(wrapped.envs.env), StepTimer(engine)
        shares = []
        for batch in range(options.batches + 1):
            outer.seconds = inner.seconds = 0.0
            without, with_wrappers = timed_batch(plain), timed_batch(wrapped)
            overhead, steps = outer.seconds - inner.seconds, plain.algorithm.settings.batch_size
            if batch:  # The first batch is a warm-up.
                shares.append(overhead / without)
                print(
                    f"Per step: {without / steps * 1e6:,.0f} µs without wrappers, "
                    f"{with_wrappers / steps * 1e6:,.0f} with, {overhead / steps * 1e6:.0f} in them"
                )
    share = sum(shares) / len(shares)
    print(f"The wrappers add {share:.1%} to training time (target: {MAX_SHARE:.0%}).")
    return int(share > MAX_SHARE)


if __name__ == "__main__":
    sys.exit(main())
