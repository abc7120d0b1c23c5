"""Level samplers and Prioritized Level Replay, in real training."""

import json

import numpy as np
import pytest
import torch

from envs.level_replay import PrioritizedLevelReplay, replay_distribution
from evaluator.documents.errors import Failure, InputError
from procgen_kit.learning.advantages import advantages
from procgen_kit.plugins.catalogue import register_level_sampler
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.sampling.levels import LevelContext, LevelSampler
from procgen_kit.sampling.trajectories import split
from procgen_kit.sweeps import stage_task

LEAPER = ("config.env_config={env_name: leaper, num_levels: 6, start_level: 10}",)
PLR = (*LEAPER, "config.level_sampler=plr")


class InTurn(LevelSampler):
    def __init__(self, context, offset: int = 0):
        super().__init__(context)
        self.context = context  # A sampler that keeps its context must still be saved.
        self.offset, self.turn, self.ended, self.played = offset, 0, [], []

    def choose(self):
        self.turn += 1
        return self.levels[(self.turn - 1) % len(self.levels)] + self.offset

    def on_episode_end(self, episode):
        self.ended.append(episode)

    def on_trajectories(self, trajectories):
        self.played += [(t.slot, set(t["level_seed"]), t.cut_at_end) for t in trajectories]


register_level_sampler("in_turn", InTurn)


@pytest.mark.parametrize(
    "path",
    [
        "config.overlap_sampling=false",
        "config.overlap_sampling=true",
        "config.wrappers=[gymnasium.wrappers.ClipReward: {min_reward: 0}]",
        "run=PPO",
    ],
)
def test_a_sampler_chooses_every_episode_s_level_and_sees_what_was_played(train, build, path):
    algorithm = train(*LEAPER, "config.level_sampler=in_turn", "stop.timesteps_total=512", path)
    sampler = algorithm.envs.level_samplers.by_game["leaper"]
    turn = iter([10, 11, 12, 13, 14, 15] * 100)
    playing = [next(turn) for _ in range(4)]
    assert len(sampler.ended) > 2
    for episode in sampler.ended:
        assert episode.level_seed == playing[episode.slot]
        playing[episode.slot] = next(turn)
    for slot in range(4):
        in_batches = [levels for own, levels, cut in sampler.played if own == slot and not cut]
        assert in_batches == [{each.level_seed} for each in sampler.ended if each.slot == slot]
    resumed = build("stop.timesteps_total=1024", resume=True).envs.level_samplers.by_game["leaper"]
    assert (resumed.turn, resumed.ended) == (sampler.turn + 4, sampler.ended)


def test_a_level_outside_the_training_set_is_refused(build):
    with pytest.raises(Failure, match=r"InTurn.choose\(\) returned 16.*from 10 to 15") as raised:
        build(*LEAPER, "config.level_sampler={in_turn: {offset: 6}}")
    assert raised.value.code.co_name == "choose"  # The error is located there, not in the env.


@pytest.mark.parametrize(
    "override, message",
    [
        ("config.env_config.num_levels=0", "Set env_config.num_levels"),
        ("config.env_config.use_generated_assets=true", "cannot be used with use_generated_assets"),
        ("config.env_config.use_sequential_levels=true", "with use_sequential_levels"),
        ("config.env_config.distribution_mode=exploration", "with the exploration mode"),
        ("config.num_env_runners=2", "with num_env_runners"),
        ("config.level_sampler=prl", "no level sampler named 'prl'. Did you mean 'plr'"),
        ("config.level_sampler=[plr, plr]", "Name only one"),
        ("config.level_sampler={plr: {temprature: 1}}", "Did you mean 'temperature'"),
    ],
)
def test_a_sampler_that_cannot_be_obeyed_is_refused(experiment_from, override, message):
    with pytest.raises(InputError, match=message):
        experiment_from(*PLR, override)


def test_the_judge_refuses_a_sampler_before_any_training(submission, cli):
    experiment = submission.path / "experiments/tiny.yaml"
    experiment.write_text(experiment.read_text() + "    level_sampler: plr\n")
    status, printed = cli("evaluate", submission.path, "--no-isolation")
    assert status == 2 and "tiny.yaml:18: the judge chooses the levels" in printed, printed
    assert not (submission.path / "evaluations").exists()


def test_the_replay_distribution_mixes_ranks_and_staleness():
    chances = replay_distribution(np.array([0.2, 0.9, 0.5]), np.array([1, 1, 2]), 0.5, 0.25)
    by_rank = np.array([1 / 9, 1, 1 / 4]) / (49 / 36)
    assert chances == pytest.approx(0.75 * by_rank + 0.25 * np.array([0.25, 0.25, 0.5]))


@pytest.fixture
def plr(experiment_from):
    settings = experiment_from(*PLR, "config.gamma=0.9", "config.lambda=0.5").config
    context = LevelContext("leaper", range(10, 16), settings, np.random.default_rng(0))
    return PrioritizedLevelReplay(context)


def test_a_level_s_score_is_its_episode_s_mean_absolute_advantage_across_batches(plr):
    rng, magnitudes = np.random.default_rng(0), []
    for starts, ends, levels in [
        ([1, 0, 0], [0, 0, 0], [12] * 3),
        ([0, 0, 1], [0, 1, 0], [12, 12, 13]),
    ]:
        values, rewards = rng.normal(size=(4, 1)), rng.normal(size=(3, 1))
        starts, ends = np.array([starts], bool).T, np.array([ends], bool).T
        batch = {"rewards": rewards, "vf_preds": values[:-1], "values_bootstrapped": values[1:]}
        batch |= {"episode_starts": starts, "terminateds": ends, "level_seed": np.array([levels]).T}
        plr.on_trajectories(split(batch))
        tensors = map(torch.from_numpy, (rewards, values, 0.9 * ~ends))
        magnitudes += advantages(*tensors, 0.5).abs().flatten().tolist()
    assert plr.scores[2] == pytest.approx(np.mean(magnitudes[:5]))
    assert np.isnan(np.delete(plr.scores, 2)).all()


def test_plr_replays_as_often_as_it_has_seen_levels_and_prefers_the_highest_score(plr):
    plr.scores[:3] = 0.1, 0.9, 0.5
    shares = np.bincount([plr.choose() - 10 for _ in range(2000)]) / 2000
    assert shares[3:] == pytest.approx([1 / 6] * 3, abs=0.03)
    assert shares[1] == pytest.approx(0.45, abs=0.03) and shares.min() > 0.01


def test_plr_s_state_is_resumed_and_its_tests_cover_the_training_levels(train, build, capsys):
    tests = "config.evaluation_interval_steps=300", "config.evaluation_duration=1"
    first = train(*PLR, *tests, "stop.timesteps_total=512")
    before = first.envs.level_samplers.by_game["leaper"]
    assert np.isfinite(before.scores).any() and "Note" not in capsys.readouterr().out
    rows = read_metrics(first.spec.run.path)
    assert [row["timesteps_total"] for row in rows if "evaluation" in row] == [320, 512]
    assert rows[-1]["evaluation"]["training_levels"]["episode_len_mean"] > 0

    after = build("stop.timesteps_total=640", resume=True).envs.level_samplers.by_game["leaper"]
    np.testing.assert_array_equal(after.scores, before.scores)
    assert after.episodes == before.episodes + 4  # It has chosen each env's first level.

    more_levels = "config.env_config.num_levels=7", "stop.timesteps_total=640"
    other = build(*PLR, *more_levels, restore=first.spec.run.path).envs.level_samplers.by_game[
        "leaper"
    ]
    assert np.isnan(other.scores).all() and "starts fresh" in capsys.readouterr().out


def test_plr_scores_levels_with_the_policy_s_scheduled_discount(build):
    algorithm = build(*PLR, "config.gamma_schedule=[[0, 0.5], [100, 0.9]]")
    algorithm.policy.now = 50
    ones = np.ones((1, 1))
    batch = {"rewards": 0 * ones, "vf_preds": ones, "values_bootstrapped": ones}
    batch |= {"episode_starts": ones > 0, "terminateds": ones < 0, "level_seed": 12 * ones}
    plr = algorithm.envs.level_samplers.by_game["leaper"]
    plr.on_trajectories(split(batch))
    assert plr.unfinished[0] == pytest.approx([1 - 0.7])


def test_a_sweep_scores_a_sampler_s_run_on_uniformly_drawn_levels(train):
    window = "config.metrics_num_episodes_for_smoothing=1", "config.evaluation_duration=1"
    algorithm = train(*PLR, *window)
    metrics = algorithm.spec.run.path / "metrics.jsonl"
    row = read_metrics(metrics.parent)[-1] | {"balanced_reward_mean": 1000}
    metrics.write_text(f"{json.dumps(row)}\n")
    assert stage_task._latest_score(algorithm.spec) <= 1
