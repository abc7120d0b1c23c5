"""What a whole competition needs: equal levels, turns, dates, cancelling, own URLs and a final."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from evaluator.grader.database import State, Submission
from evaluator.grader.mirror import Mirrors
from evaluator.grader.turns import FairSemaphore, queued_in_turn
from evaluator.limits import sandbox
from tests.grader.conftest import Team

slow = pytest.mark.slow
needs_sandbox = pytest.mark.skipif(bool(sandbox.why_unavailable()), reason="no namespaces here")

MARKUP = "<img src=x onerror=alert(1)>"
PRINTS_ITS_LEVELS = """
    def rollout():
        envs = client.make_vec({envs})
        frames = envs.reset()[0][envs.live]
        while envs.live.any():
            print(*(int(frame.sum()) for frame in frames), end=" ")
            frames, _, ends, _, _ = envs.step([9] * {envs})
            frames = frames[ends & envs.live]
    """
WAITS = """
    def train():
        honest_train()
        (outputs / "waiting").touch()
        while not (outputs / "go").exists():
            time.sleep(0.1)
    """


@contextmanager
def running(grader, root, *flags, variables=None):
    command = [sys.executable, "-m", "procgen_kit", "grader", "run", grader.path, *flags]
    with subprocess.Popen(command, cwd=root, env=os.environ | (variables or {})) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def states(grader):
    return [entry.state for entry in grader.submissions()]


def levels_of(grader, submission, seed=0):
    (log,) = grader.path.glob(f"evaluations/{submission}/*/games/starpilot-{seed}/rollout.log")
    return set(log.read_text().split())


def text_under(folder):
    return "".join(p.read_text(errors="replace") for p in folder.rglob("*") if p.is_file())


@slow
def test_a_round_shares_its_levels_and_its_final_has_new_ones_and_stays_hidden(grader, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size=None: os.urandom(size).hex())
    grader.has_fixed_levels = False
    settings = {"rules": {"episodes": 3}, "final": {"entries": 1, "seeds": 2}}
    grader.configure(**settings)
    ants, bees = grader.team("Ants"), grader.team("Bees")
    ants.submit("one-env", PRINTS_ITS_LEVELS.format(envs=1))
    bees.submit("two-envs", PRINTS_ITS_LEVELS.format(envs=2))
    bees.submit("idle", "ACTION = 4")
    bees.push("HEAD:refs/tags/final")
    assert bees.run("choose", "two-envs")[0] == 0
    assert "at most 1 in the final" in bees.run("choose", "two-envs", "idle")[1]
    assert "idle is chosen" in bees.run("choose", "idle")[1]
    assert "still open" in grader.run("final")[1]
    grader.configure(**settings, closes="2020-11-02")
    assert "3 still to be judged" in grader.run("final")[1]
    grader.work()
    first, second = grader.rows()
    assert levels_of(grader, 1) == levels_of(grader, 2) and len(levels_of(grader, 1)) == 3
    assert (first["value"], first["rank"]) == (second["value"], second["rank"])

    printed = grader.run("final")[1]
    assert "Ants, submission-one-env (one of its best" in printed and "idle (chosen)" in printed
    assert "entries are fixed" in bees.run("choose", "two-envs")[1]
    assert "have no result" in grader.run("release")[1]
    grader.configure(**settings)
    assert "its final has begun" in ants.submit("late")[1]
    grader.work()
    assert len(levels_of(grader, 1) | levels_of(grader, 4) | levels_of(grader, 4, seed=1)) == 9
    assert [(each["state"], each["tracks"]) for each in bees.status()["final"]] == [("hidden", {})]
    assert grader.rows() == [first, second] and len(ants.status()["quota"]["charged"]) == 1
    assert not [*grader.path.glob("public/**/final"), *grader.path.glob("*/*/[45]/index.html")]
    assert "The final has begun" in (grader.path / "public/index.html").read_text()
    assert "<video" in (grader.path / "finals/round-1/submissions/4/index.html").read_text()
    hidden = grader.leaderboard("../finals/round-1")["tracks"]

    assert grader.run("release")[0] == 0
    board = grader.leaderboard("round-1/final")
    rows = board["tracks"]["sample-efficiency"]["rows"]
    assert board["tracks"] == hidden and grader.leaderboard()["finals"] == [1]
    assert {row["tag"] for row in rows} == {"submission-one-env", "submission-idle"}
    assert (grader.path / "public/submissions/5/index.html").exists()
    assert bees.status()["final"][0]["tracks"]["sample-efficiency"]["value"] == -2.5 / 61.5
    grader.run("disqualify", "Ants", "one-env")
    (row,) = grader.leaderboard("round-1/final")["tracks"]["sample-efficiency"]["rows"]
    assert row["team"] == "Bees" and ants.status()["final"][0]["state"] == "disqualified"
    assert board["notes"] == [] and len(board["tracks"]["sample-efficiency"]["rows"]) > 1
    assert "two or more seeds" in grader.leaderboard()["notes"][0]
    assert "submission-idle in the final: scored" in bees.run("status")[1]


def test_a_tag_outside_the_rounds_dates_is_refused_at_no_quota(grader, team):
    grader.configure(opens="2999-01-10", closes="2999-01-31")
    assert "The round opens at 2999-01-10 00:00 UTC" in team.submit("a")[1]
    grader.configure(closes="2020-11-02t16:00-08:00")
    assert "The round closed at 2020-11-03 00:00 UTC" in team.push(team.tag("a"))[1]
    grader.configure(opens="2020-11-02 09:00 utc", closes="2999-01-31")
    code, output = team.push(team.tag("a"))
    assert code == 0 and "8 of 9" in output and "closes at 2999-02-01 00:00 UTC" in output


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        ({"closes": "31/01/2027"}, "closes should be a date such as"),
        ({"opens": 1800000000}, "opens should be a date such as"),
        ({"opens": "2027-02-01", "closes": "2027-01-31"}, "later than opens"),
        ({"team_pages_url": "example.org/teams"}, "should be a whole address"),
    ],
)
def test_bad_dates_and_addresses_are_refused(grader, dates, message):
    grader.configure(**dates)
    code, printed = grader.run("list")
    assert code == 2 and "grader.yaml:1" in printed and message in printed


def test_every_team_gets_a_turn_before_any_gets_a_second(grader):
    with grader.folder.transaction() as records:
        a, b, c, d = (records.add_team(name, name).id for name in "abcd")
        rows = [(a, "old", State.SCORED, 20), (b, "old", State.SCORED, 10)]
        rows += [(team, tag, State.QUEUED, 0) for team in (a, b) for tag in "12"]
        rows += [(c, "1", State.QUEUED, 0), (d, "interrupted", State.QUEUED, 30)]
        for team, tag, state, started in rows:
            records.save(Submission(team, 1, tag, "", "", 0, state=state, started=started))
        order = [(entry.team, entry.tag) for entry in queued_in_turn(records)]
    assert order == [(d, "interrupted"), (c, "1"), (b, "1"), (a, "1"), (b, "2"), (a, "2")]


def test_a_free_machine_goes_to_the_team_that_has_the_fewest(wait_for):
    machines, admitted, never = FairSemaphore(2), [], threading.Event()

    def run(team):
        with machines.turn(team, never):
            admitted.append(team)

    with machines.turn(1, never):
        with machines.turn(1, never):
            threads = [threading.Thread(target=run, args=(team,)) for team in (1, 1, 2)]
            for count, thread in enumerate(threads, 1):
                thread.start()
                wait_for(lambda count=count: len(machines._waiting) == count)
            assert admitted == []
        for thread in threads:
            thread.join()
    assert admitted == [2, 1, 1]


@slow
def test_cancelling_stops_a_run_and_returns_only_unused_quota(grader, team, root, wait_for):
    for name in ("running", "queued", "organiser's"):
        team.submit(name, WAITS)
    page = grader.path / "public/submissions/1/index.html"
    with running(grader, root, "--once", "--trust-submissions") as worker:
        wait_for(lambda: list(grader.path.glob("evaluations/1/*/games/*/outputs/waiting")))
        wait_for(lambda: "Running: 0 of 1 runs done" in page.read_text())
        assert "No quota was used" in team.run("cancel", "queued")[1]
        assert grader.run("cancel", "Ants", "organiser's", "-m", "Asked by mail")[0] == 0
        code, printed = team.run("cancel", "running")
        assert code == 0 and "Cancelled by the team" in printed and "No quota" not in printed
        assert worker.wait(timeout=120) == 0
    entries = team.status()["submissions"]
    assert [(e["state"], e["charged"]) for e in entries] == [("cancelled", c) for c in (1, 0, 0)]
    assert "Asked by mail" in entries[2]["message"] and ">Cancelled<" in page.read_text()
    assert grader.rows() == [] and not list(grader.path.glob("evaluations/*/*/games/*/work"))
    assert "Only a queued or running" in team.run("cancel", "running")[1]
    assert "Did you mean" in team.run("cancel", "runing")[1]
    grader.team("Bees").submit("theirs")
    assert "Ants has no accepted tag" in team.push("HEAD:refs/tags/cancel-submission-theirs")[1]


@slow
def test_tags_at_a_teams_own_url_pass_the_same_checks_and_quota(grader, cli, tmp_path):
    hosted = tmp_path / "hosted.git"
    grader.configure({"episodes": 2}, per_day=2, team_pages_url="https://example.org/teams/")
    assert "not a git URL" in grader.run("add-team", "Otters", "--url=ext::sh -c id")[1]
    assert grader.run("add-team", "Otters", f"--url=file://{hosted}")[0] == 0
    assert "Otters: the tags cannot be fetched" in grader.work()

    subprocess.run(["git", "init", "-q", "--bare", hosted], check=True)
    team = Team(tmp_path / "otters", str(hosted), cli)
    team.submit("1-windows", **{"run.sh": "true\r\n"})
    for name in ("2-good", "3-regretted", "4-too-many"):
        team.submit(name)
    for command, name in (("cancel", "3-regretted"), ("choose", "2-good")):
        assert team.run(command, name, "--remote=grader")[0] == 0
    grader.work()
    found = [(entry.tag, entry.state, entry.chosen) for entry in grader.submissions()]
    assert found == [
        ("submission-2-good", "scored", True),
        ("submission-3-regretted", "cancelled", False),
    ]

    team.push("--force", team.tag("2-good"))
    team.run("choose", "--none", "--remote=grader")
    grader.work()
    assert grader.work().count("\n") == 1 and not grader.submissions()[0].chosen
    (page,) = grader.path.glob("team-pages/*/index.html")
    for reason in ("Windows line endings", "over the quota", "cannot be moved"):
        assert page.read_text().count(reason) == 1
    team.git("remote", "set-url", "grader", grader.path / "teams/otters.git")
    status = team.status()
    assert status["page"] == f"https://example.org/teams/{page.parent.name}/index.html"
    assert status["fetch_error"] == "" and "cannot be moved" in team.run("status")[1]


@slow
def test_a_disk_that_fills_up_is_the_graders_fault_and_costs_no_quota(grader, team, small_disk):
    (grader.path / "evaluations").symlink_to(disk := small_disk("1100m"))
    grader.configure({"episodes": 2, "max_disk_gb": 2}, retries=0)
    team.submit(
        "a", "def train(): honest_train(); (outputs / 'w').write_bytes(bytes(2 * 10**8)); 1 / 0"
    )
    assert "submission-a: the disk" in grader.work()
    assert list(disk.glob("**/w")) == []
    small_disk("900m")
    team.submit("b")
    code, printed = grader.run("run", "--once", "--trust-submissions")
    assert code == 1 and "Submissions wait" in printed and "Traceback" not in printed
    found = [(entry.state, entry.charged, entry.faults) for entry in grader.submissions()]
    assert found == [(State.FAULT, False, 1), (State.QUEUED, True, 0)]

    small_disk("2g")
    grader.configure({"episodes": 2, "max_disk_gb": 2}, closes="2020-11-02")
    grader.run("cancel", "Ants", "b")
    assert "1 that the grader failed to judge" in grader.run("final")[1]
    grader.run("retry")
    grader.work()
    assert grader.rows()[0]["failed"] == {} and grader.run("final")[0] == 0


def test_a_commit_that_later_rules_refuse_costs_no_quota(grader, team):
    team.submit("a", weights="0" * 2_000_000)
    grader.configure({"max_file_mb": 1})
    grader.work()
    assert [(entry.state, entry.charged) for entry in grader.submissions()] == [("failed", False)]


def test_a_page_that_cannot_be_written_holds_up_no_other(grader, team):
    for name in "ab":
        team.submit(name)
    (pages := grader.path / "public/submissions").mkdir(parents=True)
    (pages / "1").touch()
    with grader.folder.transaction() as records:  # As if the worker had begun it and been killed.
        records.save(replace(records.submissions()[0], started=1.0))
    (scratch := grader.path / "evaluations/1/sample-efficiency/prepared").mkdir(parents=True)
    for name in "ab":
        code, printed = grader.run("cancel", "Ants", name)
        assert code == 0 and "A page cannot be written" in printed
    assert (pages / "2/index.html").exists() and grader.rows() == []
    (pages / "1").unlink()
    grader.work()
    assert (pages / "1/index.html").exists() and not scratch.exists()


@slow
def test_at_a_teams_own_url_one_bad_tag_or_choice_blocks_no_other(grader, cli, tmp_path):
    hosted = tmp_path / "hosted.git"
    subprocess.run(["git", "init", "-q", "--bare", hosted], check=True)
    grader.configure(final={"entries": 1})
    grader.run("add-team", "Otters", f"--url={hosted}")
    team = Team(tmp_path / "otters", str(hosted), cli)

    def fetch():
        Mirrors(grader.folder, print).fetch_all()
        queued = [entry for entry in grader.submissions() if entry.state is State.QUEUED]
        return {entry.tag.removeprefix("submission-"): entry.chosen for entry in queued}

    team.submit("a")
    team.push("HEAD:refs/tags/final-submission-a")
    fetch()
    team.git("tag", "--delete", "submission-a")
    team.push(":refs/tags/submission-a")
    (grader.path / "teams/otters.git/refs/tags/submission-a3.lock").touch()
    for name in ("a/2", "a3", "b"):
        team.submit(name)
    team.push("HEAD:refs/tags/final-submission-b")
    assert fetch() == {"a": True, "b": False}
    team.push(":refs/tags/final-submission-a")
    fetch()
    assert fetch() == {"a": False, "b": True}

    team.push(":refs/tags/final-submission-b")
    team.git("remote", "set-url", "grader", grader.path / "teams/otters.git")
    status = team.status()
    assert "submission-a3 could not be submitted" in status["fetch_error"]
    assert "git cannot store this beside submission-a" in status["refusals"][0]["message"]
    team.run("choose", "a")
    assert fetch() == {"a": True, "b": False}


FAILS_LOUDLY = f"""
    def rollout():
        honest_rollout() if client.terms().game.env_name == "starpilot" else None
        sys.exit("LOG-OF-" + client.terms().game.env_name + {MARKUP!r})
    """


@slow
def test_pages_are_linked_and_keep_logs_and_private_games_hidden(grader, browser_page):
    private_range = {"return_min": 0, "return_blind": 1, "return_max": 5}
    private = {"night": {"env_name": "bossfight", "private_range": private_range}}
    grader.configure({"games": "maze,starpilot", "episodes": 2}, private_games=private)
    ants, bees = grader.team(MARKUP), grader.team("Bees")
    ants.submit("<b>bold</b>", FAILS_LOUDLY)
    bees.submit("a", **{"run.sh": "echo LOG-OF-setup; exit 1"})
    grader.work()
    with grader.folder.transaction() as records:
        own, other = map(grader.folder.team_page, records.teams())
    assert "LOG-OF" not in text_under(grader.path / "public")
    assert own.name not in text_under(grader.path / "public") + text_under(other)
    assert "LOG-OF-setup" in text_under(other) and "LOG-OF-maze" not in text_under(other)
    assert not any(word in text_under(own) for word in ("LOG-OF-private", "bossfight", "OF-setup"))

    page = browser_page
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto((grader.path / "public/index.html").as_uri())
    assert "no interval" in page.locator("tr:not(.published) .score").inner_text()
    for start in (page.url, (own / "index.html").as_uri()):
        page.goto(start)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.locator("tbody").get_by_role("link", name="submission-<b>bold</b>").click()
        assert page.locator("h1").inner_text() == f"{MARKUP}: submission-<b>bold</b>"
        assert page.locator("#state").inner_text() == "Scored" and page.locator("img").count() == 0
        assert page.locator("tbody tr").last.inner_text().split()[:4] == [
            "night",
            "private",
            "−0.250",
            "crashed",
        ]
        assert [text.split(":")[0] for text in page.locator("h3").all_inner_texts()] == [
            "maze",
            "starpilot",
        ]
        assert page.locator("video").first.evaluate("v => v.play().then(() => v.videoWidth)") == 128
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("pre").all_inner_texts() == [f"LOG-OF-maze{MARKUP}"]
    page.goto((grader.path / "public/round-1/index.html").as_uri())
    page.get_by_text("All 2 submissions").click()
    page.locator("#submissions").get_by_role("link", name="submission-a").click()
    assert page.locator("#state").inner_text() == "Failed"


@slow
@needs_sandbox
@pytest.mark.parametrize("grader", ["outside /tmp"], indirect=True)
def test_on_a_cluster_teams_run_side_by_side_isolated_and_survive_a_lost_node(
    grader, nodes, root, wait_for
):
    grader.configure({"episodes": 2}, retries=0)
    code = f"{WAITS}\n    assert not Path({str(grader.folder.database)!r}).exists()"
    for name in ("Ants", "Bees"):
        grader.team(name).submit("a", code, **{"aicrowd.json": '{"resumable": true}'})

    def waiting():
        return list(grader.path.glob("evaluations/*/*/games/*/outputs/waiting"))

    flags = ("--once", f"--ray-address={nodes.address}")
    with running(grader, root, *flags, variables=nodes.variables) as worker:
        wait_for(lambda: len(waiting()) == 2 or worker.poll() is not None)
        assert states(grader) == ["running"] * 2
        nodes.kill_second()
        time.sleep(2)  # Its agent must be dead before it is told to go on.
        for path in waiting():
            path.with_name("go").touch()
        assert worker.wait(timeout=300) == 0
    assert [(s.state, s.faults) for s in grader.submissions()] == [("scored", 0)] * 2
    paths = grader.path.glob("evaluations/*/*/games/*/result.json")
    results = [json.loads(path.read_text()) for path in paths]
    assert [(r["verdict"], r["provenance"]["isolated"]) for r in results] == [("ok", True)] * 2
    assert sum("was interrupted once" in " ".join(r["notes"]) for r in results) == 1


@slow
@needs_sandbox
def test_a_node_with_no_sandbox_gets_no_run(grader, team, on_path, root, request, capfd):
    path = os.environ["PATH"]
    # The mock fails on the node that calls it first, which it knows by the PID of the raylet.
    script = f"""
        node=$(cut -d ' ' -f 4 /proc/$PPID/stat)
        mkdir {grader.root}/first 2>/dev/null && touch {grader.root}/$node
        if [ -e {grader.root}/$node ]; then echo No permissions >&2; exit 1; fi
        PATH='{path}' exec bwrap "$@"
        """
    on_path("bwrap", script)
    nodes = request.getfixturevalue("nodes")
    grader.configure({"episodes": 2}, retries=0)
    team.submit("a")
    flags = ("--once", f"--ray-address={nodes.address}")
    with running(grader, root, *flags, variables=nodes.variables | {"PATH": path}) as worker:
        assert worker.wait(timeout=300) == 0
    assert "submissions cannot be isolated there" in capfd.readouterr().out
    (result,) = grader.path.glob("evaluations/*/*/games/*/result.json")
    assert json.loads(result.read_text())["provenance"]["isolated"] and states(grader) == ["scored"]


@slow
def test_a_cluster_without_authentication_is_refused(grader, root):
    command = [sys.executable, "-m", "procgen_kit", "grader", "run", grader.path]
    variables = os.environ | {"RAY_AUTH_MODE": "disabled"}
    done = subprocess.run(
        [*command, "--ray-address=127.0.0.1:1"], cwd=root, env=variables, capture_output=True
    )
    assert done.returncode == 1 and b"Set RAY_AUTH_MODE=token" in done.stderr
