"""Training's speed and memory: the kit beside its peers, its limits and itself under the judge.

    .venv/bin/python benchmarks/training.py [--against sb3 network ...] [--json FILE]
    .venv/bin/python benchmarks/training.py --against --vary config.cpu_kernels=false

All train the baseline's network by its recipe, and take turns with the kit as racing.py describes.
Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contenders import LIMITS, PEERS, Field, peers_python
from racing import Contender, Mark, race

Row = dict[str, Any]
# Any other's turn is 3 s. In shorter ones, the timers that fall due meanwhile weigh too much.
_TURN_S = {"engine": 0.25, "roof": 0.5} | dict.fromkeys(PEERS, 6.0)


def speeds(contender: Contender, marks: list[Mark], parts: int) -> tuple[float, list[float]]:
    """Its steps/s from the first mark to the last, and in each of `parts` of that."""
    edges = [marks[round(i * (len(marks) - 1) / parts)] for i in range(parts + 1)]
    each = [contender.speed(first, last) for first, last in itertools.pairwise(edges)]
    return contender.speed(marks[0], marks[-1]), each


def compared(kit: Contender, others: list[Contender], batches: int) -> Iterator[Row]:
    marks = race({each: _TURN_S.get(each.name, 3.0) for each in (kit, *others)}, batches)
    own, own_parts = speeds(kit, marks[kit], batches)
    for other in others:
        speed, parts = speeds(other, marks[other], batches)
        ratios = [mine / theirs for mine, theirs in zip(own_parts, parts, strict=True)]
        other.close()
        row = measured(other, speed)
        yield row | {"kit_steps_per_second": own, "ratio": own / speed, "ratios": ratios}


def measured(contender: Contender, speed: float) -> Row:
    return {
        "name": contender.name,
        "steps_per_second": speed,
        "peak_memory_gb": max(each.total for each in contender.memory),
        "first_step_s": contender.start_up,
    }


def measure(options: argparse.Namespace) -> dict[str, Any]:
    peers = [name for name in options.against if name in PEERS]
    python = options.peers_python or (peers_python() if peers else Path())
    with Field(options.set) as field:
        kit = field.kit()
        # All the peers at once would not fit in memory, so each has a race of its own.
        near: list[Contender] = [field.judged()] if "judged" in options.against else []
        near += [field.limit(name) for name in options.against if name in LIMITS]
        near += [field.kit(change, *change.split()) for change in options.vary]
        rows = list(compared(kit, near, options.batches)) if near or not peers else []
        for name in peers:
            peer = field.peer(name, python, keep_pages=not options.plain_allocator)
            rows += compared(kit, [peer], options.batches)
        rows.insert(0, measured(kit, speeds(kit, kit.marks()[1:], 1)[0]))
        said = (kit.folder / "log").read_text().splitlines()
        network = next(line for line in said if line.startswith("Network:"))
        return field.facts | {"network": network, "rows": rows}


def targets(result: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    kit, *others = result["rows"]
    machine = result["machine"]
    has_bf16 = machine["fastest_precision"] == "bf16"
    least = dict.fromkeys(PEERS, 5 if has_bf16 else 2) | {"rllib_tf": 2 if has_bf16 else 1.2}
    least |= {"network": 0.9, "roof": 0.5}
    if machine["gpu"]:  # The multiples are for CPUs.
        least = dict.fromkeys(PEERS, 1)
    for row in others:
        name = row["name"]
        if name in least:
            yield f"{least[name]} times the speed of {name}", row["ratio"] >= least[name]
        if name in PEERS:
            yield f"half the memory of {name}", kit["peak_memory_gb"] <= row["peak_memory_gb"] / 2
        if name == "judged":
            yield "the judge costs under 5%", 1 / row["ratio"] > 0.95


def show(result: dict[str, Any]) -> None:
    print("{cpu}, GPU: {gpu}".format(**result["machine"]), result["network"], sep="\n")
    print("| | steps/s | the kit's, meanwhile | kit ÷ it | spread | peak GB | first step, s |")
    print("|---" * 7 + "|")
    for row in result["rows"]:
        beside = " | | "
        if ratios := row.get("ratios"):
            beside = "{kit_steps_per_second:,.0f} | {ratio:.2f} | ".format(**row)
            beside += f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(
            "| {name} | {steps_per_second:,.0f} | {0} | {peak_memory_gb:.2f} | {first_step_s:.0f} |"
            "".format(beside, **row)
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    everyone = ["judged", *LIMITS, *PEERS]
    add = parser.add_argument
    add("--against", nargs="*", choices=everyone, default=everyone, help="default: all")
    add("--batches", type=int, choices=range(1, 100), default=2, metavar="N", help="for each")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a change for all")
    add("--vary", action="append", default=[], metavar="KEY=VALUE", help="race the kit with this")
    add("--peers-python", type=Path, metavar="PATH", help="one that has the peers installed")
    add("--plain-allocator", action="store_true", help="for the peers: slower, and smaller")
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
