"""The commands, run in this process."""

import json

import imageio_ffmpeg
import numpy as np
import pytest
from ray.tune.registry import register_env

from procgen_kit.cli.display import describe
from procgen_kit.runs.monitor import Progress
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.batched import BatchedProcgen, BatchedWrapper


@pytest.fixture
def checkpoint(train):
    return train("config.env_config.num_levels=1").spec.run.checkpoints()[-1]


@pytest.fixture
def played(cli, checkpoint, tmp_path):
    def play(*arguments):
        out = tmp_path / f"rollout-{len(list(tmp_path.glob('rollout-*')))}.json"
        status, printed = cli("rollout", checkpoint, "--out", out, *arguments)
        assert status == 0, printed
        return Rollout.read(out), printed

    return play


def test_a_rollout_plays_all_levels_and_prints_what_it_stored(played):
    rollout, printed = played("--episodes", "12")
    mean, error = np.mean(rollout.returns), np.std(rollout.returns, ddof=1) / 12**0.5
    assert (len(rollout.returns), rollout.game.num_levels, rollout.trained_steps) == (12, 0, 256)
    assert f"return {mean:.2f} ± {error:.2f}, score {(mean - 2.5) / 61.5:.3f}" in printed
    assert "Not the rules' score" not in printed


def test_a_seed_fixes_a_rollout(played):
    first, again, other = (played("--seed", seed)[0].lengths for seed in (1, 1, 2))
    assert first == again != other


def test_greedy_actions_play_one_level_the_same_way_each_time(played):
    one_level = ("--set", "config.env_config.num_levels=1", "--seed", "0")
    greedy, printed = played(*one_level, "--greedy")
    assert len(set(greedy.lengths)) == 1 < len(set(played(*one_level)[0].lengths))
    assert "Not the rules' score: level 0 only" in printed


def test_a_rollout_cut_short_says_so(played):
    rollout, printed = played("--episodes", "1e3", "--steps", "3200", "--seed", "0")
    assert f"cut short at {len(rollout.returns)} of 1000 episodes" in printed


def test_videos_hold_their_episodes_and_replace_none(played, tmp_path):
    rollouts = [played("--episodes", "1", "--video-dir", tmp_path / "v")[0] for _ in range(2)]
    frames = [imageio_ffmpeg.count_frames_and_secs(v)[0] for v in sorted(tmp_path.glob("v/*.mp4"))]
    assert frames == [rollout.lengths[0] for rollout in rollouts]


class Inflate(BatchedWrapper):
    told = ()

    def step(self, actions):
        frames, rewards, ends = self.env.step(actions)
        return frames, rewards + 1000, ends


def inflated(config):
    Inflate.told += (config["rollout"],)
    return Inflate(BatchedProcgen(config))


@pytest.mark.parametrize("run", ["BatchedPPO", "PPO"])
def test_training_in_one_process_then_rolling_out_reports_raw_returns(cli, tiny, tmp_path, run):
    import ray

    register_env("inflated", inflated)
    Inflate.told = ()
    status, printed = cli(
        *("train", "-f", tiny, "--debug", "--rollout", "--experiment-name", "[b]mine"),
        *("--set", f"run={run}", "--set", "env=inflated"),
    )
    assert status == 0, printed
    (stored,) = tmp_path.glob("outputs/?b?mine/starpilot-*/rollouts/*.json")
    assert max(Rollout.read(stored).returns) < 100
    assert Inflate.told == (False, True) and not ray.is_initialized()


def test_a_finished_run_resumes_to_a_plain_answer(cli, tiny):
    assert ", seed 7\n" in cli("train", "-f", tiny, "--debug", "--seed", "7")[1]
    folder = tiny.parent / "outputs" / "tiny"  # No -f: the run records its file.
    status, printed = cli("train", "--debug", "--resume", folder, "--set", "config.lr=1e-4")
    assert status == 0
    assert "Changed config.lr: 0.0005 -> 0.0001" in printed
    assert "Already at stop.timesteps_total" in printed


def test_score_shows_each_games_latest_rollout_by_the_rules_and_their_mean(cli, played, tmp_path):
    real = played()[0].model_dump()
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / "other.json").write_text("[]")
    for i, (game, returns, levels) in enumerate(
        [
            ("coinrun", [10] * 5, 0),
            ("coinrun", [0, 10, 10, 10, 10], 0),
            ("maze", [5] * 5, 0),
            ("maze", [10] * 5, 9),
            ("coinrun", [10], 0),
        ]
    ):
        changes = {"game": {"env_name": game, "num_levels": levels}, "returns": returns}
        changes |= {"episodes_wanted": len(returns)}
        changes |= {"trained_on": real["trained_on"] | {"env_name": game}}
        changes |= {"finished": i, "experiment": "[bold]mine:smile:"}
        Rollout(**real | changes).write(tmp_path / "all" / f"{i}.json")
    status, printed = cli("score", tmp_path / "all")
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert status == 0 and lines[0] == "[bold]mine:smile:, trained on level 0 for about 260 steps"
    assert "coinrun 256 5 8.00 ± 2.00 0.600 ± 0.400 1" in lines
    assert "mean (2 of 16) 0.300" in lines
    assert f"{lines[0]}, played on levels 0 to 8" in lines
    assert "maze is not the rules' score: levels 0 to 8 only." in lines
    assert "2 more left out" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("validate nowhere.yaml", "nowhere.yaml: No such file"),
        ("train -f {tiny} --set config.gama=1", "Did you mean 'gamma'?"),
        ("train -f {tiny} --resume", "no run to resume"),
        ("train -f {tiny} --restore {tiny}", "not a procgen-kit checkpoint"),
        ("train -f {tiny} --steps 100", "--set stop.timesteps_total=N"),
        ("train -f {tiny} --rollout --out {tiny}", "already there"),
        ("train -f {tiny} --local-dir {tiny}", "Choose another with --local-dir"),
        ("train -f {tiny} --experiment-name ../up", "no slash"),
        ("rollout -f {tiny}", "Train first"),
        ("rollout --episodes 0", "should be a whole number, 1 or more"),
        ("rollout --temperature nan", "should be a number"),
        ("score {tiny}", "not a procgen-kit rollout file"),
        ("score {tiny.parent}", "or rollout here"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(cli, tiny, tmp_path, arguments, message):
    before = tiny.read_text()
    status, printed = cli(*(word.format(tiny=tiny) for word in arguments.split()))
    assert (status, message in printed, "Traceback" in printed) == (2, True, False), printed
    assert list(tmp_path.iterdir()) == [tiny] and tiny.read_text() == before


def test_variables_choose_the_experiment_the_checkpoint_and_the_episodes(
    cli, tiny, checkpoint, monkeypatch, root
):
    default = json.loads((root / "aicrowd.json").read_text())["experiment"]
    assert cli("validate") == cli("validate", root / default)
    monkeypatch.setenv("EXPERIMENT", str(tiny))
    assert "Valid. tiny:" in cli("validate")[1]
    monkeypatch.setenv("CHECKPOINT", str(checkpoint))
    monkeypatch.setenv("EPISODES", "3")
    assert "3 episodes: return" in cli("rollout")[1]
    monkeypatch.setenv("EPISODES", "many")
    assert cli("rollout") == (2, "EPISODES should be a whole number, 1 or more, not 'many'.\n")


def test_the_status_line(experiment_from):
    progress = Progress("learning", 0.5, 64, 30, 1500, seconds_left=90, mean_return=64, score=1)
    assert describe(progress, experiment_from()) == (
        0.25,
        "64/256 steps | learning 50% | 1,500 steps/s | return 64.00, score 1.000 | 0:01:30 left",
    )
