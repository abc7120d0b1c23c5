"""Compare training speed and memory with other trainers, upper bounds and a run under the judge.

    .venv/bin/python benchmarks/training.py [--against sb3 network ...] [--json FILE]
    .venv/bin/python benchmarks/training.py --against --vary config.cpu_kernels=false

All train the baseline's network with its hyperparameters, interleaved as programs.py describes.
Exits with 1 if a target is missed.
"""

import itertools
import json
import sys
from argparse import ArgumentParser, Namespace, RawTextHelpFormatter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from programs import LIMITS, PEERS, Launcher, Program, ProgressPoint, interleave, peers_python

Row = dict[str, Any]
# Seconds per turn (default 3). In short turns, timers that expired while suspended skew the speed.
_TURN_S = {"engine": 0.25, "roof": 0.5} | dict.fromkeys(PEERS, 6.0)


def speeds(program: Program, points: list[ProgressPoint], parts: int) -> tuple[float, list[float]]:
    """Return the program's steps/s over all of `points`, and over each of `parts` intervals."""
    edges = [points[round(i * (len(points) - 1) / parts)] for i in range(parts + 1)]
    each = [program.speed(first, last) for first, last in itertools.pairwise(edges)]
    return program.speed(points[0], points[-1]), each


def compare(kit: Program, others: list[Program], batches: int) -> Iterator[Row]:
    points = interleave({each: _TURN_S.get(each.name, 3.0) for each in (kit, *others)}, batches)
    kit_speed, kit_parts = speeds(kit, points[kit], batches)
    for other in others:
        speed, parts = speeds(other, points[other], batches)
        ratios = [mine / theirs for mine, theirs in zip(kit_parts, parts, strict=True)]
        other.close()
        comparison = {"kit_steps_per_second": kit_speed, "ratio": kit_speed / speed}
        yield result_row(other, speed) | comparison | {"ratios": ratios}


def result_row(program: Program, speed: float) -> Row:
    return {
        "name": program.name,
        "steps_per_second": speed,
        "peak_memory_gb": max(each.total for each in program.memory),
        "first_step_s": program.startup_seconds,
    }


def measure(options: Namespace) -> dict[str, Any]:
    peers = [name for name in options.against if name in PEERS]
    python = options.peers_python or (peers_python() if peers else Path())
    with Launcher(options.set) as launcher:
        kit = launcher.start_kit()
        # The peers do not all fit in memory at once, so each is compared with the kit separately.
        others: list[Program] = [launcher.start_judged()] if "judged" in options.against else []
        others += [launcher.start_limit(name) for name in options.against if name in LIMITS]
        others += [launcher.start_kit(change, *change.split()) for change in options.vary]
        rows = list(compare(kit, others, options.batches)) if others or not peers else []
        for name in peers:
            peer = launcher.start_peer(name, python, keep_pages=not options.plain_allocator)
            rows += compare(kit, [peer], options.batches)
        rows.insert(0, result_row(kit, speeds(kit, kit.progress()[1:], 1)[0]))
        log = (kit.folder / "log").read_text().splitlines()
        network = next(line for line in log if line.startswith("Network:"))
        return launcher.setup | {"network": network, "rows": rows}


def targets(result: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    kit, *others = result["rows"]
    machine = result["machine"]
    has_bf16 = machine["fastest_precision"] == "bf16"
    min_ratio = dict.fromkeys(PEERS, 5 if has_bf16 else 2) | {"rllib_tf": 2 if has_bf16 else 1.2}
    min_ratio |= {"network": 0.9, "roof": 0.5}
    if machine["gpu"]:  # The speed-up targets above apply only to CPUs.
        min_ratio = dict.fromkeys(PEERS, 1)
    for row in others:
        name = row["name"]
        if name in min_ratio:
            yield f"{min_ratio[name]} times the speed of {name}", row["ratio"] >= min_ratio[name]
        # On a GPU, CUDA's libraries add the same host memory to both sides.
        if name in PEERS and not machine["gpu"]:
            yield f"half the memory of {name}", kit["peak_memory_gb"] <= row["peak_memory_gb"] / 2
        if name == "judged":
            yield "the judge costs under 5%", 1 / row["ratio"] > 0.95


def show(result: dict[str, Any]) -> None:
    print("{cpu}, GPU: {gpu}".format(**result["machine"]), result["network"], sep="\n")
    print("| | steps/s | kit's steps/s | kit ÷ this | spread | peak GB | first step, s |")
    print("|---" * 7 + "|")
    for row in result["rows"]:
        comparison = " | | "
        if ratios := row.get("ratios"):
            comparison = "{kit_steps_per_second:,.0f} | {ratio:.2f} | ".format(**row)
            comparison += f"{min(ratios):.2f} to {max(ratios):.2f}"
        cost = "{peak_memory_gb:.2f} | {first_step_s:.0f}".format(**row)
        print(f"| {row['name']} | {row['steps_per_second']:,.0f} | {comparison} | {cost} |")


def main() -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    names = ["judged", *LIMITS, *PEERS]
    add = parser.add_argument
    add("--against", nargs="*", choices=names, default=names, help="default: all")
    add("--batches", type=int, choices=range(1, 100), default=2, metavar="N", help="timed batches")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override for all programs")
    add("--vary", action="append", default=[], metavar="KEY=VALUE", help="add a variant of the kit")
    add("--peers-python", type=Path, metavar="PATH", help="a Python with the peers installed")
    add("--plain-allocator", action="store_true", help="peers use default malloc (slower, smaller)")
    add("--json", type=Path, metavar="FILE", default=Path("outputs/benchmark.json"))
    options = parser.parse_args()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    result = measure(options)
    result["targets"] = dict(targets(result))
    options.json.write_text(json.dumps({"version": 1} | result, indent=1))
    show(result)
    for target, met in result["targets"].items():
        print("met:" if met else "MISSED:", target)
    return int(not all(result["targets"].values()))


if __name__ == "__main__":
    sys.exit(main())
