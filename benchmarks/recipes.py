"""Compare the training speed of the recipes with that of an earlier commit's quick.yaml.

    .venv/bin/python benchmarks/recipes.py [--commit 7b1315b] [--batches 24]

Each runs its own commit's `train` command on starpilot, interleaved as programs.py describes.
Exits with 1 if a target is missed.
"""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

from programs import ROOT, Launcher, interleave
from training import speeds

FIRST_RELEASE = "7b1315b"
MIN_RATIOS = {"quick": 1.25, "cpu": 2.5}
MAX_MEMORY_GB = 2.0
_PARTS = 4  # The number of intervals over which the spread of a ratio is measured.


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--commit", default=FIRST_RELEASE, help="default: the first release")
    parser.add_argument("--batches", type=int, choices=range(_PARTS, 999), default=24, metavar="N")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="bench-") as folder, Launcher([]) as launcher:
        archive = ["git", "archive", f"--output={folder}/commit.tar", options.commit]
        if subprocess.run(archive, cwd=ROOT).returncode:
            return 2
        subprocess.run(["tar", "xf", "commit.tar"], cwd=folder, check=True)
        earlier = launcher.start_recipe("earlier", Path(folder), "quick")
        programs = [earlier, *(launcher.start_recipe(name, ROOT, name) for name in MIN_RATIOS)]
        points = interleave(dict.fromkeys(programs, 3.0), options.batches)

    print(launcher.setup["machine"]["cpu"])
    print(f"| recipe | steps/s | ratio to {options.commit}'s quick | spread | peak GB |")
    print("|---" * 5 + "|")
    earlier_speed, earlier_parts = speeds(earlier, points[earlier], _PARTS)
    missed = []
    for program in programs:
        speed, parts = speeds(program, points[program], _PARTS)
        ratios = [mine / theirs for mine, theirs in zip(parts, earlier_parts, strict=True)]
        ratio, memory = speed / earlier_speed, max(each.total for each in program.memory)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {program.name} | {speed:,.0f} | {ratio:.2f} | {spread} | {memory:.2f} |")
        if program is not earlier and (ratio < MIN_RATIOS[program.name] or memory >= MAX_MEMORY_GB):
            missed.append(program.name)
    for name in missed:
        print(f"MISSED: {name} at {MIN_RATIOS[name]} times the speed, in under {MAX_MEMORY_GB} GB")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
