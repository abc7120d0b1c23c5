"""How long a push waits for the grader's answer, with many submissions stored.

    .venv/bin/python benchmarks/pushing.py [--stored 1000] [--pushes 7]

The worst case: all of them are the pushing team's, each with its tag, and with scores on 16 games
and both tracks. What is pushed is this repository's own files. Exits with 1 if any push takes 2 s.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import Queue, State, Submission, Team
from evaluator.grader.repository import Repository
from evaluator.rules.ranges import GAMES
from evaluator.rules.rules import TRACKS

TARGET_S = 2.0


def made_up_result() -> dict[str, object]:
    games = {game: random.random() for game in GAMES}
    remarks: dict[str, object] = {"failures": [], "warnings": [], "notes": []}
    return {key: random.random() for key in ("value", "low", "high")} | {"games": games} | remarks


def tagged(work: Repository, name: str) -> str:
    work.run("commit", "--allow-empty", "--message", name)
    work.run("tag", "--annotate", "--message", name, tag := f"submission-{name}")
    return tag


def fill(records: Queue, team: Team, work: Repository, count: int) -> None:
    for i in range(count):
        tag, tracks = tagged(work, f"old-{i}"), {track: made_up_result() for track in TRACKS}
        tag_sha, commit = work.run("rev-parse", tag, "HEAD").split()
        records.save(
            Submission(
                team.id, 1, tag, tag_sha, commit, time.time(), state=State.SCORED, tracks=tracks
            )
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=1000)
    parser.add_argument("--pushes", type=int, default=7)
    options, seconds = parser.parse_args(), []
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "Benchmark", f"GIT_{role}_EMAIL": "b@example.com"}

    with tempfile.TemporaryDirectory() as top:
        grader, work = GraderFolder.create(Path(top, "grader")), Repository(Path(top, "work"))
        grader.rules_file.write_text("per_day: 1e6\nper_round: 1e6\n")
        Repository(Path(top)).run(
            "clone", "--no-tags", str(Path(__file__).resolve().parents[1]), "work"
        )
        with grader.transaction() as records:
            team = grader.add_team(records, "Busy")
            fill(records, team, work, options.stored)
        grader.repository(team).run("fetch", "--tags", str(work.path))

        for i in range(options.pushes):
            tag, began = tagged(work, f"new-{i}"), time.perf_counter()
            work.run("push", str(grader.repository(team).path), tag)
            seconds.append(time.perf_counter() - began)
        with grader.transaction() as records:
            queued = len(records.submissions(state=State.QUEUED))

    print(
        f"{queued} of {options.pushes} pushes queued, with {options.stored:,} stored: median "
        f"{statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s (target: {TARGET_S} s)"
    )
    return int(queued < options.pushes or max(seconds) >= TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
