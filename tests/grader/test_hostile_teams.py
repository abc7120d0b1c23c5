"""Whatever a team sends or does is that team's verdict, and shows it nothing that is secret."""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from evaluator.judging.isolation import Isolation
from evaluator.limits import sandbox
from evaluator.rules.rules import load_rules
from tests.grader.conftest import RUN_SH

slow = pytest.mark.slow
needs_sandbox = pytest.mark.skipif(bool(sandbox.why_unavailable()), reason="no namespaces here")

NIGHT_RUN = {"env_name": "starpilot", "use_backgrounds": False}
NIGHT_RUN["private_range"] = {"return_min": -1, "return_blind": 0, "return_max": 4}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d/" * 498 + "f": ""}, "over 50 folders deep"),
        ({("é" * 100 + "/") * 6 + "f": ""}, "not a usable file name"),
        ({"aicrowd.json": json.dumps({"experiment": "a\0b"})}, "should be a file's path"),
        ({"aicrowd.json": json.dumps({"experiment": "a" * 200_000})}, "should be a file's path"),
    ],
    ids=["deep", "long in bytes", "null byte", "long variable"],
)
def test_a_commit_that_could_not_be_judged_is_refused_at_the_push(grader, team, files, message):
    code, output = team.submit("a", **files)
    assert code == 1 and message in output and grader.submissions() == []


def test_a_run_sh_that_links_into_pretrained_weights_is_refused_at_the_push(team):
    team.commit(**{"p/.pretrained": "", "p/run.sh": RUN_SH})
    (team.path / "run.sh").unlink()
    (team.path / "run.sh").symlink_to("p/run.sh")
    team.commit_all()
    code, output = team.push(team.tag("a"))
    assert code == 1 and "a folder that the judge leaves out" in output


def test_a_push_of_too_many_tags_or_into_a_full_repository_is_refused(grader, team):
    team.commit()
    assert "over 50 tags" in team.push(*(team.tag(str(number)) for number in range(51)))[1]
    assert team.submit("a")[0] == 0
    with open(f"{team.remote}/objects/earlier-pushes", "wb") as file:  # noqa: PTH123
        file.truncate(11 * 10**9)
    assert "over the limit of 10 GB" in team.submit("b", weights=os.urandom(10**6).hex())[1]
    assert team.run("cancel", "a")[0] == 0


@slow
def test_a_commit_with_more_files_than_a_command_line_holds_is_judged(grader, team):
    grader.configure({"episodes": 2})
    assert team.submit("a", **{f"{number:060}": "" for number in range(13_000)})[0] == 0
    grader.work()
    assert team.states() == ["scored"]


@slow
def test_deep_folders_and_large_outputs_cost_only_their_own_team(grader, team):
    grader.configure({"episodes": 2}, max_kept_mb=1)
    team.submit("deep", "os.chdir(outputs)\nfor _ in range(1100): os.mkdir('d'), os.chdir('d')")
    team.submit("large", "(outputs / 'weights').write_bytes(bytes(2 * 10**6))")
    grader.team("Bees").submit("small", "(outputs / 'weights').write_bytes(bytes(10**5))")
    assert "Traceback" not in grader.work()
    found = [(each.state, each.charged, each.faults) for each in grader.submissions()]
    assert found == [("scored", True, 0)] * 3
    printed = team.run("status", "deep")[1] + team.run("status", "large")[1]
    assert "rule broken" in printed and "it held over 1 MB" in printed
    assert [path.parts[-6] for path in grader.path.glob("evaluations/*/*/games/*/outputs/*")] == [
        "3"
    ]


@slow
@needs_sandbox
def test_a_private_game_s_name_and_spread_stay_hidden(grader, team):
    grader.configure(private_games={"night-run": NIGHT_RUN})
    team.submit(
        "a", "print(os.environ, open('/proc/self/mountinfo').read()); (outputs / 'w').touch()"
    )
    grader.work()
    (run,) = grader.path.glob("evaluations/1/*/games/night-run-0")
    log = (run / "train.log").read_text()
    assert "OUTPUTS_DIR" in log and "night" not in log and (run / "outputs/w").exists()
    assert len(set(json.loads((run / "result.json").read_text())["returns"])) > 1
    for page in (
        *grader.path.glob("public/*/1/index.html"),
        *grader.path.glob("team-pages/*/1/*l"),
    ):
        rows = {
            row.count("night-run"): row for row in page.read_text().split("<tr>") if "<td>" in row
        }
        assert "±" in rows[0] and "±" not in rows[1].partition("</tr>")[0]


@slow
def test_other_users_can_read_only_the_pages_unless_a_group_is_granted_more(grader, team):
    team.submit("a")
    grader.work()
    shutil.copyfile(grader.folder.database, grader.path / "backup.sqlite")
    grader.run("list")

    def mode(name):
        return stat.S_IMODE((grader.path / name).stat().st_mode)

    visible = {path.name for path in grader.path.iterdir() if mode(path.name) & 0o044}
    assert visible == {"public", "hooks"}
    assert mode("team-pages") == 0o711
    grader.folder.database.chmod(0o660)
    grader.run("list")
    assert mode("queue.sqlite") == 0o660


@slow
@needs_sandbox
def test_nothing_starts_until_the_disk_has_all_that_the_rules_promise(grader, team, small_disk):
    (grader.path / "cache").symlink_to(disk := small_disk("1300m"))
    grader.configure({"episodes": 2, "max_disk_gb": 0.2})
    fills = '[[ $1 != --setup ]] || head -c 190M /dev/zero >"$PROCGEN_KIT_VENV/junk"\n'
    team.submit("a", **{"run.sh": fills + RUN_SH})
    grader.team("Bees").submit("a")
    assert grader.run("run", "--once", "--jobs=1")[0] == 0
    assert len(grader.rows()) == 2 and list(disk.glob("**/junk")) == []

    grader.configure({"episodes": 2, "max_disk_gb": 1})
    team.submit("b")
    code, printed = grader.run("run", "--once")
    assert code == 1 and "need 2.1 GB free" in printed and team.states()[-1] == "queued"


@slow
@needs_sandbox
@pytest.mark.parametrize(
    ("jobs", "used", "state"), [(1, 7900, "scored"), (2, 0, "scored"), (2, 7900, "grader's fault")]
)
def test_a_cuda_error_returns_the_quota_only_on_a_shared_gpu_that_was_full(
    grader, team, nvml, jobs, used, state
):
    nvml({"memory.total": 8000, "memory.used": used})
    grader.configure(retries=0)
    team.submit("a", "def train(): time.sleep(0.5); sys.exit('CUDA out of memory.')")
    grader.run("run", "--once", f"--jobs={jobs}")
    assert team.states() == [state]


def test_a_grader_owes_a_run_only_its_share_of_a_small_host(monkeypatch):
    monkeypatch.setattr("evaluator.judging.isolation.total_memory", lambda: 8 * 2**30)
    rules = load_rules("full")
    assert Isolation(under_grader=True).promised_gib(rules, jobs=2) == 4
    assert Isolation().promised_gib(rules, jobs=2) == 16


PAUSES_IN_ROLLOUT = """
    def train():
        honest_train()
        print(time.time())
    def rollout():
        (outputs / "playing").touch()
        while Path(os.environ["PROCGEN_KIT_VENV"], "pause").exists():
            time.sleep(0.1)
        honest_rollout()
    """
SET_UP = 'cd "$PROCGEN_KIT_VENV"; [[ ! -e offline ]] && { mkdir first && touch pause; exit 0; }'


@pytest.fixture
def interrupted(grader, team, root, wait_for):
    """The grader was killed in a rollout. Returns the team's environment and training log."""
    grader.configure({"episodes": 2})
    run_sh = f"if [[ $1 == --setup ]]; then {SET_UP}; exit 1; fi\n{RUN_SH}"
    team.submit("a", PAUSES_IN_ROLLOUT, **{"run.sh": run_sh})
    grader.has_fixed_levels = False
    command = [sys.executable, "-m", "procgen_kit", "grader", "run", grader.path]
    with subprocess.Popen([*command, "--trust-submissions"], cwd=root) as process:
        try:
            wait_for(lambda: list(grader.path.glob("evaluations/1/*/*/*/outputs/playing")))
        finally:
            process.kill()
    (environment,) = grader.path.glob("cache/ants/environments/*")
    (log,) = grader.path.glob("evaluations/1/*/games/*/train.log")
    return environment, log


@slow
def test_a_set_up_that_fails_after_a_restart_is_retried_and_loses_no_training(grader, interrupted):
    environment, log = interrupted
    trained_at = log.read_text()
    (environment / "pause").rename(environment / "offline")
    assert grader.work().count("run.sh --setup exited with 1") == 3
    assert [(each.state, each.charged) for each in grader.submissions()] == [("failed", True)]
    (environment / "offline").unlink()
    grader.run("retry", "--failed")
    grader.work()
    assert grader.rows()[0]["failed"] == {} and log.read_text() == trained_at


@slow
def test_changed_rules_set_an_evaluation_aside_and_a_cancellation_frees_its_disk(
    grader, interrupted
):
    environment, log = interrupted
    shutil.copytree(grader.path / "evaluations", grader.root / "copy", ignore=lambda *_: ["server"])
    grader.configure({"episodes": 3})
    (environment / "pause").unlink()
    grader.work()
    assert len(list(grader.path.glob("evaluations/1/*/games/*/train.log"))) == 2

    shutil.rmtree(grader.path / "evaluations")
    (grader.root / "copy").rename(grader.path / "evaluations")
    with closing(sqlite3.connect(grader.folder.database)) as database, database:
        database.execute("UPDATE submissions SET state = 'cancelled'")
    grader.work()
    assert {"work", "outputs"}.isdisjoint(path.name for path in log.parent.iterdir())
