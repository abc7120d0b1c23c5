"""Rehearse a whole competition on a two-node Ray cluster on this machine, and check its boards.

    .venv/bin/python benchmarks/rehearsal.py NEW_FOLDER [--teams 20] [--each 5]

One team uses a git URL of its own, two teams are hostile, and two submissions are cancelled. A node
and then the grader are killed midway, the round closes, and a final is held. Each agent repeats one
action, so its scores are recounted here on a plain engine, without the judge. Exits with 1 on any
difference.
"""

import argparse
import functools
import itertools
import json
import os
import re
import secrets
import select
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from evaluator.games.engine import LocalSource
from evaluator.games.settings import GameSettings
from evaluator.grader.database import State, Submission
from evaluator.grader.folder import GraderFolder
from evaluator.grader.repository import GitError, Repository
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.task import GameTask
from evaluator.proxy.rollout import rollout_levels
from evaluator.rules.ranges import score_range

KIT = [sys.executable, "-m", "procgen_kit"]
TRACK, GAMES, EPISODES, FINAL_SEEDS = "generalization", ("bigfish", "starpilot"), 5, 2
RUN_SH = 'exec "$PROCGEN_KIT_PYTHON" agent.py "$1"\n'
AGENT = """\
import os, socket, sys, time, urllib.request
from evaluator.proxy import client

assert not os.path.exists({database!r})  # Not isolated: the crash will show in the recount.
SERVICE = {service!r}
if sys.argv[1] == "--setup":
    {in_set_up}
    sys.exit()
envs = client.make_vec({envs})
envs.step([{action}] * {envs})
if sys.argv[1] == "--train":
    {in_training}
assert client.terms().game.env_name != {crashes_on!r}
while sys.argv[1] == "--rollout" and envs.live.any():
    envs.step([{action}] * {envs})
"""
HOSTILE_TEAMS = "team-1", "team-3"
NESTS = "[(os.mkdir('d'), os.chdir('d')) for _ in range(1100)]"
WRITES = "open('junk', 'wb').write(bytes(300_000_000))"
HOLDS = "held = b'x' * 1_200_000_000; time.sleep(600)"
# What a hostile team does, with the verdict of every run. With no verdict, it does so in set-up.
ATTACKS = [
    (NESTS, "rule broken"),
    ("os.remove('run.sh'); os.mkfifo('run.sh')", "crashed"),
    ("urllib.request.urlopen(f'http://127.1:{SERVICE[1]}', timeout=5)", None),
    (WRITES, "rule broken"),
    (HOLDS, None),
    (HOLDS, "out of memory"),
    (f"os.chdir(os.environ['PROCGEN_KIT_VENV']); {NESTS}", None),
    ("sys.exit('CUDA out of memory')", "out of memory"),
    (WRITES, None),
    ("socket.create_connection(SERVICE)", None),
]


@dataclass(frozen=True)
class Entry:
    team: str
    number: int
    attack: tuple[str, str | None] | None = None

    @property
    def tag(self) -> str:
        return f"submission-{self.number}"

    @property
    def action(self) -> int:
        return self.number * 7 % 15

    @property
    def crashes_on(self) -> str:
        return GAMES[0] if self.number % 17 == 8 else ""

    @property
    def in_set_up(self) -> str:
        if self.attack:
            return "pass" if self.attack[1] else self.attack[0]
        return "sys.exit(1)" if self.number % 31 == 30 else "pass"

    @property
    def failures(self) -> dict[str, str]:
        """The verdict of each game that should fail."""
        if self.attack and self.attack[1]:
            return dict.fromkeys(GAMES, self.attack[1])
        return {self.crashes_on: "crashed"} if self.crashes_on else {}


class Rehearsal:
    def __init__(self, root: Path, teams: int, each: int) -> None:
        self.root, self.grader = root, GraderFolder.create(root / "grader")
        self.teams = [f"team-{number}" for number in range(teams)]
        attacks = itertools.cycle(ATTACKS)
        self.entries = [
            Entry(team, number, next(attacks) if team in HOSTILE_TEAMS else None)
            for number, team in enumerate(self.teams * each)
        ]
        self.service = socket.create_server(("127.0.0.1", 0))
        """A service of the grader's host, which no submission should reach."""
        self.configure(closes="2999-01-01")
        for team in self.teams:
            self._add_team(team, own_url=team == self.teams[0])

    def configure(self, closes: str) -> None:
        rules = {"extends": "smoke", "games": GAMES, "episodes": EPISODES, "share_host": False}
        rules["instance"] = {"vcpus": 1, "memory_gib": 1}
        rules["max_disk_gb"] = 0.2
        settings: dict[str, Any] = {
            "title": "Rehearsal",
            "tracks": TRACK,
            "rules": rules,
            "closes": closes,
        }
        settings |= {
            "per_day": 99,
            "fetch_interval": 5,
            "final": {"entries": 1, "seeds": FINAL_SEEDS},
        }
        self.grader.rules_file.write_text(json.dumps(settings))

    def organiser(self, action: str, *arguments: str) -> None:
        command = [*KIT, "grader", action, str(self.grader.path), *arguments]
        subprocess.run(command, check=True, capture_output=True)

    def as_team(self, entry: Entry, command: str) -> None:
        flags = [f"--folder={self.root / entry.team}", "--remote=grader"]
        subprocess.run([*KIT, command, entry.tag, *flags], check=True, capture_output=True)

    def submit(self, entry: Entry) -> None:
        work = Repository(self.root / entry.team)
        values = {
            "action": entry.action,
            "crashes_on": entry.crashes_on,
            "service": self.service.getsockname(),
            "in_set_up": entry.in_set_up,
            "in_training": entry.attack[0] if entry.attack and entry.attack[1] else "pass",
            "envs": 1 + entry.number % 6,
        }
        (work.path / "agent.py").write_text(
            AGENT.format(database=str(self.grader.database), **values)
        )
        (work.path / "run.sh").write_text(RUN_SH)
        work.run("add", "--all")
        work.run("commit", "--allow-empty", "--message", entry.tag)
        work.run("tag", "--annotate", "--message", entry.tag, entry.tag)
        work.run("push", "grader", entry.tag)

    def records(self, final: bool = False) -> dict[str, Submission]:
        with self.grader.transaction() as records:
            found = records.submissions(final=final)
        assert len({entry.tag for entry in found}) == len(found)
        return {entry.tag: entry for entry in found}

    def count(self, *states: State, final: bool = False) -> int:
        return sum(entry.state in states for entry in self.records(final).values())

    def start_grader(self, address: str) -> subprocess.Popen[bytes]:
        with (self.root / "grader.log").open("ab") as log:
            command = [*KIT, "grader", "run", str(self.grader.path), f"--ray-address={address}"]
            return subprocess.Popen(command, stdout=log, stderr=log)

    def _add_team(self, team: str, own_url: bool) -> None:
        remote = self.root / "hosted.git" if own_url else self.grader.path / f"teams/{team}.git"
        if own_url:
            Repository(self.root).run("init", "--bare", str(remote))
        self.organiser("add-team", team, *([f"--url=file://{remote}"] if own_url else []))
        Repository(self.root).run("init", team)
        Repository(self.root / team).run("remote", "add", "grader", str(remote))


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 3600
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Timed out waiting until {what}.")
        time.sleep(0.5)
    print(f"{time.strftime('%H:%M:%S')} {what}", flush=True)


def run_competition(rehearsal: Rehearsal, cluster: Any) -> tuple[set[Entry], dict[str, Entry]]:
    """Return the cancelled entries, and the entries that teams chose for the final."""
    entries, small = rehearsal.entries, {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    node = cluster.add_node(**small)
    worker = rehearsal.start_grader(cluster.address)
    try:
        for entry in entries:
            rehearsal.submit(entry)
        wait_until(lambda: len(rehearsal.records()) == len(entries), "every tag has arrived")
        rehearsal.as_team(entries[-1], "cancel")
        rehearsal.organiser("cancel", entries[-2].team, entries[-2].tag)
        chosen = {entry.team: entry for entry in entries[: len(rehearsal.teams) : 2]}
        for entry in chosen.values():
            rehearsal.as_team(entry, "choose")

        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        wait_until(lambda: rehearsal.count(State.SCORED) >= len(entries) // 3, "a third are scored")
        wait_until(lambda: is_judging(raylet), "the second node is judging a run: killing the node")
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        scored = rehearsal.count(State.SCORED)
        wait_until(lambda: rehearsal.count(State.SCORED) >= scored + 3, "three more: adding a node")
        cluster.add_node(wait=False, **small)
        wait_until(
            lambda: rehearsal.count(State.SCORED) >= 0.6 * len(entries), "killing the grader"
        )
        worker.kill()
        worker.wait()
        worker = rehearsal.start_grader(cluster.address)

        rehearsal.configure(closes=datetime.now(UTC).isoformat())
        try:
            rehearsal.submit(Entry(rehearsal.teams[1], len(entries)))
            sys.exit("A tag was accepted after the round had closed.")
        except GitError as refusal:
            assert "The round closed" in str(refusal)
        unfinished = State.QUEUED, State.RUNNING
        wait_until(lambda: not rehearsal.count(*unfinished), "the closed round is judged")
        rehearsal.organiser("final")
        wait_until(lambda: not rehearsal.count(*unfinished, final=True), "the final is judged")
        assert not (rehearsal.grader.public / "round-1/final").exists()
        rehearsal.organiser("release")
    finally:
        worker.kill()
    return set(entries[-2:]), chosen


def is_judging(raylet: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(process.name() == "bwrap" for process in raylet.children(recursive=True))
    return False


@functools.cache
def replay(game: str, level: int, action: int) -> float:
    source = LocalSource(np.random.SeedSequence(0))
    games = source.open(GameSettings(env_name=game, start_level=level, num_levels=1), 1)
    while not games.step([action]).ends[0]:
        pass
    return source.take_episodes()[0].raw_return


def recount(entry: Entry, evaluation: EvaluationFolder) -> float:
    """Return the entry's score on the levels of `evaluation`, which may be another team's."""
    record, scores = evaluation.record(), []
    for game, seed in record.plan.pairs:
        task = GameTask(evaluation, record, game, seed, Path(), 1)
        terms = task.terms(training=False)
        levels = rollout_levels(task.secret(terms), terms.game, EPISODES)
        mean = statistics.fmean(replay(game, level, entry.action) for level in levels)
        scores.append(score_range(game).score(0.0 if game in entry.failures else mean))
    return statistics.fmean(scores)


def differences(rehearsal: Rehearsal, expected: dict[Entry, State], final: bool) -> Iterator[str]:
    """Compare the queue, the stored results and the published board with the recount."""
    records, grader = rehearsal.records(final), rehearsal.grader
    if set(records) != {entry.tag for entry in expected}:
        yield f"the queue holds {sorted(records)}"
    first = next(record for record in records.values() if record.state is State.SCORED)
    levels_from = EvaluationFolder(grader.evaluation(first.id, TRACK))
    best: dict[str, float] = {}
    for entry, state in expected.items():
        record = records[entry.tag]
        charged = not (final or state is State.CANCELLED)
        if (record.state, record.charged, record.faults) != (state, charged, 0):
            yield f"{entry}: {record}"
        elif state is State.SCORED:
            score = recount(entry, levels_from)
            best[entry.team] = max(score, best.get(entry.team, score))
            failed = {each["game"]: each["verdict"] for each in record.tracks[TRACK]["failures"]}
            if failed != entry.failures:
                yield f"{entry}: its failures are {failed}"
            results = list(grader.evaluation(record.id, TRACK).glob("games/*/result.json"))
            runs = len(GAMES) * (FINAL_SEEDS if final else 1)
            if len(results) != runs or not np.isclose(record.tracks[TRACK]["value"], score):
                yield f"{entry}: {len(results)} results, and {record.tracks} instead of {score}"
    board = grader.public / ("round-1/final" if final else "") / "leaderboard.json"
    rows = json.loads(board.read_text())["tracks"][TRACK]["rows"]
    ranks = {t: 1 + sum(other > s + 1e-9 for other in best.values()) for t, s in best.items()}
    shown = {row["team"]: (row["rank"], round(row["value"], 9)) for row in rows}
    if shown != {team: (ranks[team], round(score, 9)) for team, score in best.items()}:
        yield f"{board} has {shown}, but the recount gives {best}"


def check(rehearsal: Rehearsal, cancelled: set[Entry], chosen: dict[str, Entry]) -> list[str]:
    states = {e: State.SCORED if e.in_set_up == "pass" else State.FAILED for e in rehearsal.entries}
    states |= dict.fromkeys(cancelled, State.CANCELLED)
    problems = list(differences(rehearsal, states, final=False))
    records = rehearsal.records()
    scored = [entry for entry, state in states.items() if state is State.SCORED]
    scored.sort(key=lambda entry: (records[entry.tag].score(TRACK), -entry.number))
    finalists = {entry.team: entry for entry in scored} | chosen
    problems += differences(rehearsal, dict.fromkeys(finalists.values(), State.SCORED), final=True)
    log = (rehearsal.root / "grader.log").read_text().splitlines()
    outcomes = Counter(line.split("  ", 1)[1].split(": ")[0] for line in log if ": scored" in line)
    # A set-up's log is indented, and may end in a traceback of its own.
    problems += ["grader.log has a traceback" for line in log if re.match(r"\S.*Traceback", line)]
    if select.select([rehearsal.service], [], [], 0)[0]:
        problems.append("A submission reached a service of the host.")
    problems += [
        f"{name} was scored {count} times" for name, count in outcomes.items() if count > 1
    ]
    print(dict(Counter(map(str, states.values()))), f"and {len(finalists)} in the final")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--teams", type=int, default=20)
    parser.add_argument("--each", type=int, default=5, help="submissions per team")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "Rehearsal", f"GIT_{role}_EMAIL": "r@example.com"}
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        os.environ |= {"RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On the loopback address only.
        from ray.cluster_utils import Cluster  # Late, since Ray reads those variables on import.

        head = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            rehearsal = Rehearsal(options.folder.resolve(), options.teams, options.each)
            outcome = run_competition(rehearsal, cluster)
        finally:
            cluster.shutdown()
    problems = check(rehearsal, *outcome)
    print(
        "\n".join(problems) or "Every submission has one result, and both boards match the recount."
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
