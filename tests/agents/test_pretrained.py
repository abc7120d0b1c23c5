"""The agents in pretrained/: where they come from, and what a user can do with them."""

import json
from pathlib import Path

import pytest

import procgen_kit
from evaluator.judging.snapshot import select_files
from evaluator.rules.ranges import GAMES
from evaluator.scoring.statistics import Estimate
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.rollouts import Rollout

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "pretrained"


def test_each_game_has_the_weights_of_a_judged_run_and_no_optimiser_state():
    sources = json.loads((FOLDER / "sources.json").read_text())
    assert sorted(sources) == sorted(path.stem for path in FOLDER.glob("*.npz")) == sorted(GAMES)
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 15e6
    for game, source in sources.items():
        checkpoint = Checkpoint.open(FOLDER / f"{game}.npz")
        result = json.loads((ROOT / source / "result.json").read_text())
        (record,) = (ROOT / source).glob("outputs/*/*/run.json")
        assert (result["game"], result["verdict"]) == (game, "ok")
        assert checkpoint.experiment == json.loads(record.read_text())["experiment"]
        assert checkpoint.steps == read_metrics(record.parent)[-1]["timesteps_total"]
        assert checkpoint.state()["policy"]["optimizers"] == []


def test_the_published_runs_used_the_default_recipe_as_it_is_now(experiment_from):
    records = list(ROOT.glob("benchmarks/results/cpu-*/**/run.json"))
    assert len(records) > len(GAMES)
    for record in records:
        stored = json.loads(record.read_text())["experiment"]
        game = f"config.env_config.env_name={stored['config']['env_config']['env_name']}"
        # The judged runs have seed 0. A run made by --train leaves the seed unset.
        seed_overrides = [] if "cpu-unjudged" in record.parts else ["config.seed=0"]
        recipe = experiment_from(game, *seed_overrides, path=ROOT / "experiments/cpu.yaml")
        expected = recipe.resolved()
        configs = [each["config"] for each in (expected, stored)]
        for now, then in (configs, [each["model"]["custom_model_config"] for each in configs]):
            for key in now.keys() - then.keys():  # Added since that run.
                assert key not in (ROOT / "experiments/cpu.yaml").read_text()
                del now[key]
        for section in ("run", "env", "config", "rollout"):
            assert stored[section] == expected[section], record


def test_the_published_runs_used_the_attention_recipe_as_it_is_now(experiment_from):
    records = list(ROOT.glob("benchmarks/results/attention-*/**/run.json"))
    assert len(records) >= len(GAMES)
    for record in records:
        stored = json.loads(record.read_text())["experiment"]
        game = f"config.env_config.env_name={stored['config']['env_config']['env_name']}"
        path = ROOT / "experiments/attention.yaml"
        expected = experiment_from(game, "config.seed=600", path=path).resolved()
        expected["config"]["gamma"] = stored["config"]["gamma"]  # The schedule replaces it.
        # These runs record no value for this option, and did not share weights.
        stored["config"]["model"]["custom_model_config"].setdefault("mirror_sharing", False)
        for section in ("run", "env", "config", "rollout"):
            assert stored[section] == expected[section], record


@pytest.mark.parametrize("game", GAMES)
def test_load_opens_each_agent(game):
    agent = procgen_kit.load(FOLDER / f"{game}.npz")
    envs = agent.make_env(seed=0)
    probabilities = agent.probabilities(envs.reset()[0])
    envs.close()
    assert agent.games == (game,) and agent.steps > 990_000
    assert probabilities.shape == (1, 13) and probabilities.max() > 1.2 / 13  # Untrained: 1 / 13.


@pytest.mark.slow
def test_an_agent_plays_as_well_as_it_was_judged(cli, tmp_path):
    flags = ("--episodes=128", "--seed=0", "--out", tmp_path / "result.json")
    status, printed = cli("rollout", FOLDER / "leaper.npz", *flags)  # Its episodes are short.
    assert status == 0, printed
    source = json.loads((FOLDER / "sources.json").read_text())["leaper"]
    judged = Estimate.of(json.loads((ROOT / source / "result.json").read_text())["returns"])
    played = Rollout.read(tmp_path / "result.json").mean_return
    assert played.mean == pytest.approx(judged.mean, abs=1.5)  # Over three standard errors.


@pytest.mark.parametrize(
    ("path", "fix"),
    [
        ("pretrained/coinrn.npz", "Did you mean pretrained/coinrun.npz?"),
        ("pretrained/coinrun", "Did you mean pretrained/coinrun.npz?"),
        ("CoinRun", "Did you mean pretrained/coinrun.npz?"),
        ("pretrained", "Name one, such as pretrained/bigfish.npz."),
        ("pretrained/outputs", "Train first"),
    ],
)
def test_a_wrong_name_gets_the_name_of_an_agent(cli, monkeypatch, path, fix):
    monkeypatch.chdir(ROOT)
    status, printed = cli("rollout", path)
    assert status == 2 and fix in printed


def test_an_agent_is_not_a_run_to_resume(cli):
    status, printed = cli("train", "--resume", FOLDER / "maze.npz")
    assert status == 2 and "use --restore or --fine-tune" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "is_noted"), [("--restore", True), ("--fine-tune", False)])
def test_training_can_start_from_an_agent(cli, flag, is_noted):
    start = Checkpoint.open(FOLDER / "maze.npz").steps if flag == "--restore" else 0
    settings = [f"stop.timesteps_total={start + 128}", "config.num_envs_per_env_runner=4"]
    flags = [f"--set={each}" for each in (*settings, "config.env_config.env_name=maze")]
    status, printed = cli(
        "train", "--debug", "-f", ROOT / "experiments/cpu.yaml", flag, FOLDER / "maze.npz", *flags
    )
    assert status == 0, printed
    assert ("Note: the checkpoint has no optimiser state" in printed) == is_noted


def test_the_judge_s_snapshot_leaves_them_out():
    files = select_files(ROOT, max_mb=30)
    assert Path("run.sh") in files.names
    assert [name for name in files.names if name.parts[0] == "pretrained"] == []
