"""Time the smoke experiment's training and rollout against importing torch and RLlib.

    .venv/bin/python benchmarks/start_up.py [--rounds 5]

The two commands alternate, after one untimed round. Exits with 1 if the median ratio exceeds 2.5.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAX_RATIO = 2.5


def seconds_of(command: list[str], **variables: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, check=True)
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    imports = [sys.executable, "-c", "import torch, ray.rllib.algorithms.algorithm"]
    smoke = ["./run.sh", "--train", "--rollout", "-f", "experiments/smoke.yaml"]
    ratios = []
    with tempfile.TemporaryDirectory() as outputs:
        for _ in range(parser.parse_args().rounds + 1):
            import_s = seconds_of(imports, RLLIB_TEST_NO_TF_IMPORT="1")
            smoke_s = seconds_of(smoke, OUTPUTS_DIR=outputs, PROCGEN_KIT_VENV=sys.prefix)
            ratios.append(smoke_s / import_s)
            print(f"imports {import_s:.1f} s, smoke {smoke_s:.1f} s, ratio {ratios[-1]:.2f}")
    median = statistics.median(ratios[1:])
    print(f"Median ratio after the first round: {median:.2f} (target: at most {MAX_RATIO}).")
    return int(median > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
