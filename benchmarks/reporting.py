"""Measure the time and memory taken by a report over 500 runs of 8M steps.

    .venv/bin/python benchmarks/reporting.py [--keep DIR]

The runs are synthetic: copies of one short real run's files, with random curves near the published
ones. Exits with 1 if the report takes more than 30 s or 1 GB.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

import numpy as np

from evaluator.rules.published import published_curve
from evaluator.rules.ranges import GAMES
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics

ROOT = Path(__file__).resolve().parents[1]
RUNS, BATCH, BATCHES, METHODS = 500, 16_384, 488, 8
MAX_SECONDS, MAX_GB = 30, 1


def write_synthetic_runs(real: RunFolder, folder: Path) -> None:
    record, row, rng = real.record(), read_metrics(real.path)[-1], np.random.default_rng(0)
    for number in range(RUNS):
        game, method = GAMES[number % len(GAMES)], number // len(GAMES) % METHODS
        (run := folder / f"method-{method}" / f"{game}-{number}").mkdir(parents=True)
        record["name"] = run.parent.name
        record["experiment"]["config"]["env_config"]["env_name"] = game
        RunFolder(run).write_record(record | {"seed": number})
        steps, pace = BATCH * np.arange(1, BATCHES + 1), rng.lognormal(0.15 * method - 0.4, 0.2)
        curve = np.interp(pace * steps, *published_curve(game, "easy", 0) or ((), ()))
        with (run / "metrics.jsonl").open("w") as file:
            for i, value in enumerate(curve * rng.normal(1, 0.03, BATCHES)):
                fields = {"timesteps_total": int(steps[i]), "time_total_s": (8 + method) * (i + 1)}
                fields |= {"episode_reward_mean": value, "balanced_reward_mean": value}
                tested = {"evaluation": {"episode_reward_mean": 0.9 * value}} if i % 8 == 7 else {}
                print(json.dumps(row | fields | tested), file=file)


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy the report to DIR")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        real, runs, out = (Path(scratch, name) for name in ("real", "runs", "report"))
        kit = [sys.executable, "-m", "procgen_kit"]
        smoke = ["train", "--debug", "-fexperiments/smoke.yaml", f"--local-dir={real}"]
        subprocess.run([*kit, *smoke], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        write_synthetic_runs(RunFolder.newest_first(real / "smoke")[0], runs)

        began = time.perf_counter()
        process = subprocess.Popen([*kit, "report", str(runs), f"--out={out}"], cwd=ROOT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, gb = time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
        if options.keep:
            shutil.copytree(out, options.keep)
    print(f"{seconds:.1f} s and {gb:.2f} GB (targets: {MAX_SECONDS} s and {MAX_GB} GB).")
    return int(bool(status) or seconds > MAX_SECONDS or gb > MAX_GB)


if __name__ == "__main__":
    sys.exit(main())
