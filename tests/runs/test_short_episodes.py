"""The first episodes to end are never shown or used. In maze, only wins end before step 500."""

import pytest

from procgen_kit.experiment.file import read_experiment
from procgen_kit.runs.checkpoints import CheckpointRanking
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sweeps.stage_task import _latest_score

RANDOM = """\
random:
  run: RandomPolicy
  checkpoint_freq: 1
  keep_checkpoints_num: null
  config:
    seed: 1
    env_config: {env_name: maze}
    num_envs_per_env_runner: 16
    rollout_fragment_length: 128
    metrics_num_episodes_for_smoothing: 2
    evaluation_duration: 16
    model: {custom_model_config: {channels: [4], blocks: 0, hidden_size: 4}}
"""


@pytest.fixture
def tiny(tiny):
    tiny.write_text(RANDOM)
    assert read_experiment(tiny).name == "random"
    return tiny


def test_they_neither_stop_a_run_nor_make_a_checkpoint_the_best_even_after_a_resume(train):
    train("stop.timesteps_total=8192", "stop.episode_reward_mean=9")
    run = train("stop.timesteps_total=16384", resume=True).spec.run
    rows = read_metrics(run.path)
    assert rows[2]["episodes_total"] > 2 and rows[2]["score"] is rows[6]["score"] is None
    balanced = [row["balanced_reward_mean"] for row in rows]
    assert balanced == [row["episode_reward_mean"] for row in rows]
    assert balanced[:3] == balanced[4:7] == [None] * 3
    assert 2 < balanced[3] < 8 and 2 < balanced[7] < 8
    ranked = CheckpointRanking(2, rows).worst_first(run.checkpoints())
    assert set(ranked[-2:]) == set(run.checkpoints()[3::4])


def test_a_run_that_met_its_target_return_stays_stopped(train):
    flags = "stop.timesteps_total=99999", "stop.episode_reward_mean=1"
    assert train(*flags).counters.steps == train(resume=True).counters.steps == 8192


def test_a_sweep_plays_whole_episodes_to_score_a_run_that_has_too_few(train):
    spec = train("stop.timesteps_total=4096").spec
    assert read_metrics(spec.run.path)[-1]["score"] is None
    assert _latest_score(spec) < 0.6
