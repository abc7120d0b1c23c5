"""Check whether memory grows over a long run, with ten times the envs, or in a rollout.

    .venv/bin/python benchmarks/memory.py long [--batches 36] [--set config.seed=0]
    .venv/bin/python benchmarks/memory.py wide
    .venv/bin/python benchmarks/memory.py rollout

In training it measures all processes' anonymous (not file-backed) memory, and in a rollout the peak
resident size. Exits with 1 if a target is missed.
"""

import math
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter

from programs import ROOT, KitProgram, Launcher

from evaluator.games.interface import FRAME_SHAPE
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import Progress

MAX_GROWTH = 1.03


def peak(kit: KitProgram, since: float = 0.0) -> float:
    return max(each.anonymous for each in kit.memory if each.time >= since)


def long(launcher: Launcher, batches: int) -> bool:
    kit = launcher.start_kit()
    peaks: list[float] = []
    print("steps, peak GB in that batch, mean return")
    while len(peaks) < batches:
        kit.run_turn(2)
        for row in read_metrics(kit.run.path)[len(peaks) :]:
            peaks.append(peak(kit, kit.progress()[len(peaks)].time))
            print(f"{row['timesteps_total']:9,} {peaks[-1]:.3f}", row["episode_reward_mean"])
    tenth = math.ceil(batches / 10)
    growth = max(peaks) / max(peaks[:tenth])
    print(f"Peak of the whole run ÷ peak of its first tenth: {growth:.3f} (target: {MAX_GROWTH}).")
    return growth <= MAX_GROWTH


def wide(launcher: Launcher) -> bool:
    config, peaks = launcher.setup["experiment"]["config"], []
    envs = config["num_envs_per_env_runner"]
    for count in (envs, 10 * envs):
        kit = launcher.start_kit(f"{count} envs", f"config.num_envs_per_env_runner={count}")
        while Progress.read(kit.run).phase != "learning":
            kit.run_turn(1)
        for _ in range(10):
            kit.run_turn(1)
        kit.close()
        peaks.append(peak(kit))
    frames = envs * config["rollout_fragment_length"] * math.prod(FRAME_SHAPE) / 1e9
    increase = peaks[1] - peaks[0]
    print(f"{peaks[0]:.2f} GB with {envs} envs, and {peaks[1]:.2f} GB with {10 * envs}.")
    print(f"Of the {increase:.2f} GB increase, the batch's frames are {9 * frames:.2f} GB.")
    return increase <= 9 * frames * 1.1  # Allow 10% for the batch's other columns and the envs.


def rollout_peak(*settings: str) -> float:
    """Return the peak GB of a rollout of climber, whose episodes are long."""
    agent = ROOT / "pretrained/climber.npz"
    command = [sys.executable, "-m", "procgen_kit", "rollout", str(agent), "--episodes=128"]
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--seed=0", f"--out={scratch}/result.json", *(f"--set={s}" for s in settings)]
        _, status, usage = os.wait4(subprocess.Popen([*command, *flags]).pid, 0)
    if status:
        raise SystemExit("The rollout failed.")
    return usage.ru_maxrss * 1024 / 1e9


def rollout(settings: list[str]) -> bool:
    unpenalised = rollout_peak(*settings, "rollout.repeat_penalty=0")
    penalised = rollout_peak(*settings, "rollout.repeat_penalty=2")
    print(f"{unpenalised:.2f} GB without a repeat penalty, and {penalised:.2f} GB with one.")
    return penalised <= 1.1 * unpenalised


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("which", choices=["long", "wide", "rollout"])
    parser.add_argument("--batches", type=int, default=36)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    if options.which == "rollout":
        return int(not rollout(options.set))
    with Launcher(options.set) as launcher:
        met = long(launcher, options.batches) if options.which == "long" else wide(launcher)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
