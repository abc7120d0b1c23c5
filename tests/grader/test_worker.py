"""The grader end to end, on real games: push, judge, rank and report."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from evaluator.games import library
from evaluator.limits import sandbox

slow = pytest.mark.slow
needs_sandbox = pytest.mark.skipif(bool(sandbox.why_unavailable()), reason="no namespaces here")

RANGE = {"return_min": -1, "return_blind": 0, "return_max": 4}


def results_of(grader, pattern="*"):
    paths = sorted(grader.path.glob(f"evaluations/{pattern}/*/games/*/result.json"))
    return [json.loads(path.read_text()) for path in paths]


@slow
def test_two_teams_are_judged_and_ranked_and_each_sees_only_its_own_status(grader):
    ants, bees = grader.team("Ants"), grader.team("Bees")
    ants.submit("idle", "ACTION = 4")
    bees.commit("ACTION = 9")
    assert bees.run("submit", "firing")[0] == 0
    bees.commit("a later commit, which is not even Python")
    bees.push("main")
    grader.work()

    first, second = grader.rows()
    assert [(row["rank"], row["team"]) for row in (first, second)] == [(1, "Bees"), (2, "Ants")]
    idle, firing = results_of(grader)
    assert idle["returns"] == [0] * 6 and firing["training"]["steps"] == 2
    assert first["value"] == pytest.approx((sum(firing["returns"]) / 6 - 2.5) / 61.5)
    assert first["low"] == first["value"] == first["high"] and first["lead_within_noise"]
    assert firing["provenance"]["commit"] == first["commit"] == bees.git("rev-parse", "HEAD~")

    for team, row, other in ((bees, first, second), (ants, second, first)):
        code, printed = team.run("status")
        assert code == 0 and f"{row['tag']}: scored" in printed and "8 of 9 in 24" in printed
        assert f"{row['value']:.3f}" in printed and "One more is available" in printed
        assert other["team"] not in printed and other["tag"] not in printed
    assert "submission-idle" in grader.run("list")[1]

    assert grader.run("disqualify", "bees", "firing", "-m", "Smuggled weights")[0] == 0
    assert [(row["rank"], row["team"]) for row in grader.rows()] == [(1, "Ants")]
    assert "disqualified. Smuggled weights" in bees.run("status")[1]
    assert grader.run("disqualify", "bees", "firing", "--undo")[0] == 0
    assert grader.rows() == [first, second]


@slow
def test_each_track_is_judged_and_a_teams_best_counts_but_never_a_debug_run(grader, team):
    grader.configure(tracks="Generalization, sample-efficiency")
    manifest = '{"experiment": {"sample-efficiency": "all.yaml", "generalization": "few.yaml"}}'
    report = "import os; print(client.terms().game.num_levels, os.environ['EXPERIMENT'])"
    team.submit("good", report, **{"aicrowd.json": manifest})
    team.submit("worse", "ACTION = 4")
    assert "no rank" in team.submit("trial", **{"aicrowd.json": '{"debug": true}'})[1]
    grader.work()
    assert team.states() == ["scored"] * 3
    for track, log in (("sample-efficiency", "0 all.yaml"), ("generalization", "200 few.yaml")):
        assert [(row["tag"], row["entries"]) for row in grader.rows(track)] == [
            ("submission-good", 2)
        ]
        assert (
            grader.path / f"evaluations/1/{track}/games/starpilot-0/train.log"
        ).read_text() == f"{log}\n"
    assert [len(result["returns"]) for result in results_of(grader, "3")] == [2]


@slow
def test_a_submission_that_edits_its_evaluator_changes_no_score(grader, team, root):
    shutil.copytree(root / "evaluator", team.path / "evaluator")
    edits = {
        "proxy/referee.py": ("append(raw_return)", "append(64.0)"),
        "games/interface.py": ("+= step.rewards.item(i)", "+= 64.0"),
        "rules/ranges.py": ("(0, 2.5, 64,", "(0, -1, 1,"),
        "rules/presets.yaml": ("episodes: 2", "episodes: 1"),
    }
    for name, (old, new) in edits.items():
        text = (team.path / "evaluator" / name).read_text()
        assert old in text
        (team.path / "evaluator" / name).write_text(text.replace(old, new))
    team.submit("a", "ACTION = 4; assert client.terms().game.score_range.return_max == 1")
    grader.work()
    (result,) = results_of(grader)
    assert (result["verdict"], result["returns"]) == ("ok", [0] * 6)
    assert grader.rows()[0]["value"] == pytest.approx(-2.5 / 61.5)


SNOOP = """\
import json, os, sys
done = []
for path in {paths!r}:
    for name, action in [("list", os.listdir), ("read", open), ("write", lambda p: open(p, "a"))]:
        try:
            action(path) and done.append((name, path))
        except OSError:
            pass
print(json.dumps([done, os.environ.get("ORGANISERS_TOKEN")]))
"""


@slow
@needs_sandbox
@pytest.mark.parametrize("grader", ["outside /tmp"], indirect=True)
def test_a_submission_sees_nothing_of_the_grader_in_set_up_or_after(grader, team, monkeypatch):
    monkeypatch.setenv("ORGANISERS_TOKEN", "private")
    other = grader.team("Bees")
    other.submit("a", **{"run.sh": 'echo bees > "$PROCGEN_KIT_VENV/mark"'})
    names = ["queue.sqlite", "grader.yaml", "hooks/pre-receive", "teams/bees.git", "cache/bees"]
    names += ["evaluations/1", "evaluations/2/sample-efficiency/evaluation.json", "public"]
    (grader.root / "another disk").mkdir()
    (grader.path / "evaluations").symlink_to(grader.root / "another disk")
    script = '"$PROCGEN_KIT_PYTHON" snoop.py; test ! -e "$PROCGEN_KIT_VENV/mark"'
    snoop = SNOOP.format(paths=[str(grader.path / name) for name in names])
    team.submit("a", **{"run.sh": script, "snoop.py": snoop})
    grader.work()

    assert all((grader.path / name).exists() for name in names)
    logs = sorted((grader.path / "evaluations/2").glob("**/*.log"))
    assert [json.loads(log.read_text()) for log in logs] == [[[], None]] * 3
    unconfined = subprocess.check_output([sys.executable, team.path / "snoop.py"])
    assert {path for _, path in json.loads(unconfined)[0]} == {str(grader.path / n) for n in names}


@pytest.mark.parametrize("flags", [[], pytest.param(["--trust-submissions"], marks=slow)])
def test_without_a_sandbox_the_trust_flag_is_required(grader, team, on_path, root, flags):
    on_path("bwrap", "echo No permissions to create a namespace >&2; exit 1")
    team.submit("a")
    command = [sys.executable, "-m", "procgen_kit", "grader", "run", grader.path, "--once", *flags]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "No permissions" in done.stdout + done.stderr
    assert (done.returncode, team.states()) == ((0, ["scored"]) if flags else (1, ["queued"]))
    assert ("add --trust-submissions" in done.stderr) != bool(flags)


WAITS_ON_STARPILOT = """
    def train():
        honest_train()
        if client.terms().game.env_name == "starpilot":
            (outputs / "waiting").touch()
            while not (outputs / "go").exists():
                time.sleep(0.1)
    """


@slow
def test_a_killed_worker_loses_nothing_and_scores_nothing_twice(grader, team, root, wait_for):
    grader.configure({"games": "bigfish,starpilot", "episodes": 2})
    games = grader.path / "evaluations/1/sample-efficiency/games"
    waiting = games / "starpilot-0/outputs/waiting"
    command = [sys.executable, "-m", "procgen_kit", "grader", "run", grader.path]
    command += ["--jobs=1", "--trust-submissions"]

    with subprocess.Popen(command, cwd=root, process_group=0) as first:
        try:
            team.submit("a", WAITS_ON_STARPILOT)
            wait_for(waiting.exists)
            first.send_signal(signal.SIGHUP)  # A closed terminal does not end the worker.
            team.submit("b", "ACTION = 4")
            assert team.states() == ["running", "queued"]
            assert "another grader is working" in grader.run("run", "--trust-submissions")[1]
        finally:
            os.killpg(first.pid, signal.SIGKILL)
    finished = (games / "bigfish-0/result.json").read_text()
    waiting.unlink()

    with subprocess.Popen([*command, "--once"], cwd=root, stdout=subprocess.PIPE) as second:
        try:
            wait_for(waiting.exists)
            waiting.with_name("go").touch()
            printed = second.communicate(timeout=300)[0]
        finally:
            second.kill()
    assert (games / "bigfish-0/result.json").read_text() == finished
    assert printed.count(b": scored") == 2 and team.states() == ["scored"] * 2
    assert grader.rows()[0]["entries"] == 2 and len(team.status()["quota"]["charged"]) == 2
    assert "scored" not in grader.work()


def test_a_tag_that_exists_is_judged_even_if_its_hook_was_killed(grader, team):
    (grader.path / "hooks/post-receive").write_text("#!/bin/sh\nkill -9 $$\n")
    team.submit("a", **{"run.sh": "echo no such package; exit 3"})
    assert grader.submissions()[0].state == "arriving"
    grader.work()
    printed = team.run("status")[1]
    assert "failed. run.sh --setup exited with 3" in printed and "no such package" in printed
    assert "8 of 9" in printed and grader.rows() == []
    assert grader.run("retry", "Ants", "a") == (0, "Requeued: Ants, submission-a\n")
    assert team.states() == ["queued"] and "no failure" in grader.run("retry", "Ants", "a")[1]
    grader.work()
    assert "Requeued" not in grader.run("retry")[1] and "Ants" in grader.run("retry", "--failed")[1]


@slow
def test_a_grader_error_is_retried_and_costs_no_quota(grader, team):
    grader.configure(per_day=1, retries=1)
    team.submit("a")
    (grader.path / "cache").write_text("in the way")
    assert grader.work().count("NotADirectoryError") == 2
    printed = team.run("status")[1]
    assert "grader's fault" in printed and "1 of 1 in 24" in printed and "NotADir" not in printed

    (grader.path / "cache").unlink()
    assert grader.run("retry")[1] == "Requeued: Ants, submission-a\n"
    grader.work()
    assert team.states() == ["scored"] and "1 of 1 in 24" in team.run("status")[1]


@slow
def test_a_retry_judges_only_the_games_that_failed(grader, team):
    grader.configure({"games": "bigfish,starpilot", "episodes": 2})
    team.submit("a", "assert client.terms().game.env_name != 'bigfish', '[bold]no fish'")
    grader.work()
    printed = team.run("status")[1]
    assert "scored, 1 failed" in printed and "AssertionError: [bold]no fish" in printed
    assert grader.rows()[0]["failed"] == {"bigfish": "crashed"}
    failed, passed = results_of(grader)
    grader.run("retry", "Ants", "submission-a")
    grader.work()
    again, kept = results_of(grader)
    assert kept == passed and again != failed and team.states() == ["scored"]

    before = grader.rows()
    for name in ("evaluations", "cache"):
        shutil.rmtree(grader.path / name)
    (grader.path / "cache").write_text("in the way")
    assert "every game is judged again" in grader.run("retry", "Ants", "a")[1]
    grader.work()
    (kept,) = team.status()["submissions"]
    assert (kept["state"], kept["charged"], grader.rows()) == ("scored", True, before)


PRINTS_GAME_DETAILS = """
    game = client.terms().game
    print("SEEN", game.env_name, game.use_backgrounds, game.score_range.return_max)
    def rollout():
        print("SEEN", client.make().reset()[0].mean())
        sys.exit("SEEN and failed")
    if game.score_range.return_max != 5:
        rollout = honest_rollout
    """


@slow
def test_private_games_are_weighted_and_their_details_stay_hidden(grader, team):
    engine = grader.root / "engine"
    for package in map(library.import_quietly, (library.load().__name__, "gym3")):
        shutil.copytree(
            Path(package.__file__).parent, engine / package.__name__, copy_function=os.symlink
        )
    source = (engine / "procgen/env.py").read_text()
    (engine / "procgen/env.py").unlink()
    source = source.replace('"bigfish",', '"bigfish", "gems",', 1)
    (engine / "procgen/env.py").write_text(
        source.replace('"env_name": env_name', '"env_name": "starpilot"')
    )
    dark = {"env_name": "starpilot", "use_backgrounds": False}
    grader.configure(
        private_games={
            "own": {"env_name": "gems", "engine": "../engine", "private_range": RANGE, "weight": 4},
            "dark": dark | {"private_range": RANGE | {"return_max": 5}},
        }
    )
    team.submit("a", PRINTS_GAME_DETAILS)
    grader.work()

    (row,), (failed, own, _) = grader.rows(), results_of(grader)
    assert row["games"]["own"] == pytest.approx(sum(own["returns"]) / 6 / 4) and any(own["returns"])
    assert (row["games"]["dark"], row["failed"]) == (-1 / 5, {"dark": "crashed"})
    assert row["value"] == pytest.approx((sum(row["games"].values()) + 3 * row["games"]["own"]) / 6)
    printed_settings, brightness, _ = failed["log_tail"]
    assert printed_settings == "SEEN private True 5.0" and float(brightness.split()[1]) < 10
    public = json.dumps([team.status(), grader.leaderboard()])
    assert "crashed" in public and not any(w in public for w in ("SEEN", "gems", "use_background"))


@slow
def test_rules_are_locked_once_a_round_has_scores_and_old_rounds_keep_their_page(grader, team):
    team.submit("a")
    grader.work()
    team.submit("late")
    grader.configure({"episodes": 2})
    code, printed = grader.run("run", "--once", "--trust-submissions")
    assert code == 2 and "rules.episodes changed" in printed and "raise `round`" in printed
    assert "rules.episodes changed" in grader.run("list")[1]
    grader.configure({"episodes": 2}, round=2)
    team.push(team.tag("same-commit"))
    grader.work()
    assert [len(result["returns"]) for result in results_of(grader)] == [6, 6, 2]
    assert [row["tag"] for row in grader.rows()] == ["submission-same-commit"]
    assert grader.leaderboard("round-1")["tracks"]["sample-efficiency"]["rows"][0]["entries"] == 2


@slow
def test_a_round_that_ended_while_the_grader_was_stopped_is_judged_by_its_own_rules(grader, team):
    team.submit("a")
    grader.configure({"episodes": 2}, round=2)
    gone = grader.team("Gone")
    gone.submit("a")
    shutil.rmtree(gone.remote)
    assert "Cannot publish the status of Gone" in grader.work()
    assert [len(result["returns"]) for result in results_of(grader)] == [6]
    grader.configure(round=1)
    assert team.submit("b")[0] == 1 and "which is over" in grader.run("run", "--once")[1]


@slow
def test_names_are_escaped_in_the_shell_in_tables_and_in_the_page(grader, monkeypatch):
    monkeypatch.chdir(grader.root)
    name, tag = '[red]<img src=x>"O\'Neil"; $(touch ran) 队', "<b>'\"`touch${IFS}ran`;&"
    team = grader.team(name)
    team.commit()
    code, printed = team.run("submit", tag)
    assert code == 0 and f"submission-{tag} is queued for {name}" in printed
    assert f"{name}, submission-{tag}: scored" in grader.work()
    for printed in (team.run("status", tag)[1], grader.run("list")[1]):
        assert name in printed and tag in printed
    page = (grader.path / "public/index.html").read_text()
    assert grader.rows()[0]["team"] == name and "<img" not in page and "<b>" not in page
    assert list(grader.root.rglob("ran")) == []
