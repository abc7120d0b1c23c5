"""Measure the latency of a push to a grader that already stores many submissions.

    .venv/bin/python benchmarks/push_latency.py [--stored 1000] [--pushes 7]

This is the worst case: every stored submission belongs to the pushing team, with a tag and scores
for 16 games on both tracks. This repository's files are pushed. Exits with 1 if a push takes 2 s.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from evaluator.grader.database import Database, State, Submission, Team
from evaluator.grader.folder import GraderFolder
from evaluator.grader.repository import Repository
from evaluator.rules.ranges import GAMES
from evaluator.rules.rules import TRACKS

TARGET_S = 2.0


def random_result() -> dict[str, object]:
    games = {game: random.random() for game in GAMES}
    remarks: dict[str, object] = {"failures": [], "warnings": [], "notes": []}
    return {key: random.random() for key in ("value", "low", "high")} | {"games": games} | remarks


def commit_and_tag(work: Repository, name: str) -> str:
    work.run("commit", "--allow-empty", "--message", name)
    work.run("tag", "--annotate", "--message", name, tag := f"submission-{name}")
    return tag


def add_scored_submissions(records: Database, team: Team, work: Repository, count: int) -> None:
    for i in range(count):
        tag, tracks = commit_and_tag(work, f"old-{i}"), {track: random_result() for track in TRACKS}
        tag_sha, commit = work.run("rev-parse", tag, "HEAD").split()
        pushed = team.id, 1, tag, tag_sha, commit, time.time()
        records.save(Submission(*pushed, state=State.SCORED, tracks=tracks))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=1000)
    parser.add_argument("--pushes", type=int, default=7)
    options = parser.parse_args()
    seconds = []
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "Benchmark", f"GIT_{role}_EMAIL": "b@example.com"}

    with tempfile.TemporaryDirectory() as temporary:
        grader = GraderFolder.create(Path(temporary, "grader"))
        work = Repository(Path(temporary, "work"))
        grader.rules_file.write_text("per_day: 1e6\nper_round: 1e6\n")
        source = Path(__file__).resolve().parents[1]
        Repository(Path(temporary)).run("clone", "--no-tags", str(source), "work")
        with grader.transaction() as records:
            grader.save_round(records, grader.settings())
            team = grader.add_team(records, "Busy")
            add_scored_submissions(records, team, work, options.stored)
        grader.repository(team).run("fetch", "--tags", str(work.path))

        for i in range(options.pushes):
            tag, start = commit_and_tag(work, f"new-{i}"), time.perf_counter()
            work.run("push", str(grader.repository(team).path), tag)
            seconds.append(time.perf_counter() - start)
        with grader.transaction() as records:
            queued = len(records.submissions(state=State.QUEUED))

    print(
        f"{queued} of {options.pushes} pushes queued, with {options.stored:,} stored: median "
        f"{statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s (target: {TARGET_S} s)"
    )
    return int(queued < options.pushes or max(seconds) >= TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
