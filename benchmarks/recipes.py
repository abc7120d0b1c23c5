"""Time the default recipe on one thread and on two, and its rollout, against an earlier commit.

    .venv/bin/python benchmarks/recipes.py [--commit d8b04a9] [--batches 100] [--rollouts 3]

Each side runs its own commit's commands. They are interleaved as programs.py describes.
Exits with 1 if a target is missed.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from contextlib import suppress
from pathlib import Path

import psutil
from programs import ROOT, Launcher, Program, interleave
from training import speeds

RELEASE = "d8b04a9"
MIN_THREAD_RATIO, MIN_SPEED_RATIO, MAX_ROLLOUT_RATIO = 1.7, 1.0, 0.75
_PARTS = 4  # The number of intervals over which the spread of a ratio is measured.


def training_ratios(earlier: Path, batches: int) -> tuple[list[float], list[float]]:
    """Return the speed of two threads over one, and of one thread over the earlier commit's one."""
    with Launcher([]) as launcher:
        print(launcher.setup["machine"]["cpu"])
        sides = ("earlier-1", earlier, 1), ("earlier-2", earlier, 2), ("1", ROOT, 1), ("2", ROOT, 2)
        programs: list[Program] = [launcher.start_recipe(*side) for side in sides]
        turns = {program: 3.0 / side[2] for program, side in zip(programs, sides, strict=True)}
        points = interleave(turns, batches)
    parts = {}
    for program in programs:
        speed, parts[program.name] = speeds(program, points[program], _PARTS)
        memory = max(each.total for each in program.memory)
        print(f"Threads {program.name}: {speed:,.0f} steps/s, {memory:.2f} GB")

    def over(first: str, second: str) -> list[float]:
        return [a / b for a, b in zip(parts[first], parts[second], strict=True)]

    return over("2", "1"), over("1", "earlier-1")


def rollout_seconds(checkouts: list[Path], seed: int) -> list[float]:
    """Time each checkout's whole command, start-up included, in turns of a second."""
    seconds = dict.fromkeys(checkouts, 0.0)
    running: dict[Path, psutil.Popen] = {}
    with tempfile.TemporaryDirectory() as scratch:
        waiting = list(checkouts)
        while waiting:
            checkout = waiting.pop(0)
            began = time.perf_counter()
            if checkout not in running:
                command = [sys.executable, "-m", "procgen_kit", "rollout", "pretrained/bigfish.npz"]
                command += ["--episodes=1000", f"--seed={seed}"]
                command += [f"--out={scratch}/{len(running)}.json"]
                running[checkout] = psutil.Popen(
                    command,
                    cwd=checkout,
                    env=os.environ | {"PROCGEN_KIT_SUBMISSION": str(checkout)},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            process = running[checkout]
            signal_tree(process, signal.SIGCONT)
            try:
                if process.wait(timeout=1):
                    sys.exit(f"The rollout of {checkout} failed.")
            except psutil.TimeoutExpired:
                signal_tree(process, signal.SIGSTOP)
                waiting.append(checkout)
            seconds[checkout] += time.perf_counter() - began
    return list(seconds.values())


def signal_tree(process: psutil.Process, number: int) -> None:
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def report(name: str, ratios: list[float]) -> float:
    mean = statistics.geometric_mean(ratios)
    print(f"{name}: {mean:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return mean


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("--commit", default=RELEASE, help="default: the latest release")
    parser.add_argument("--batches", type=int, choices=range(_PARTS, 999), default=100, metavar="N")
    parser.add_argument("--rollouts", type=int, choices=range(1, 99), default=3, metavar="N")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        archive = ["git", "archive", f"--output={folder}/commit.tar", options.commit]
        if subprocess.run(archive, cwd=ROOT).returncode:
            return 2
        subprocess.run(["tar", "xf", "commit.tar"], cwd=folder, check=True)
        threads, one_thread = training_ratios(Path(folder), options.batches)
        met = [
            report("Two threads' speed over one's", threads) >= MIN_THREAD_RATIO,
            report(f"One thread's speed over {options.commit}'s", one_thread) >= MIN_SPEED_RATIO,
        ]
        rollouts = []
        for seed in range(options.rollouts):
            now, earlier = rollout_seconds([ROOT, Path(folder)], seed)
            print(f"1,000 episodes of bigfish: {now:.1f} s, and {earlier:.1f} s before")
            rollouts.append(now / earlier)
    met.append(report(f"A rollout's time over {options.commit}'s", rollouts) <= MAX_ROLLOUT_RATIO)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
