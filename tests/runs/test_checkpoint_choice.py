"""Rollout from the last checkpoint, the best, or several."""

from pathlib import Path

import numpy as np
import pytest
import torch

from procgen_kit.runs.checkpoints import CheckpointRanking
from procgen_kit.runs.folder import steps_of
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling.episodes import Ensemble

LONG = ("stop.timesteps_total=1280", "config.metrics_num_episodes_for_smoothing=2", "config.lr=0")


@pytest.fixture
def played(cli):
    def play(*arguments):
        status, printed = cli("rollout", *arguments, "--episodes=2")
        assert status == 0, printed
        return Rollout.read(Path(printed.rpartition("Saved ")[2].strip()))

    return play


def test_a_lucky_first_few_episodes_do_not_make_a_checkpoint_the_best():
    table = [(1, 0, None), (2, 3, 9.0), (3, 10, 5.0), (4, 20, 5.0), (5, 30, 4.0)]
    keys = ("timesteps_total", "episodes_total", "episode_reward_mean")
    ranking = CheckpointRanking(10, [dict(zip(keys, row, strict=True)) for row in table])
    ranked = ranking.worst_first(Path(f"step-{n}.npz") for n in range(1, 6))
    assert list(map(steps_of, ranked)) == [1, 2, 5, 3, 4]


@pytest.mark.slow
def test_the_best_checkpoint_outlasts_pruning_and_resuming_and_can_be_played(train, played):
    train(*LONG, "keep_checkpoints_num=1")
    run = train("stop.timesteps_total=1536", resume=True).spec.run
    rows = [row for row in read_metrics(run.path) if row["balanced_reward_mean"] is not None]
    best = max(reversed(rows), key=lambda row: row["balanced_reward_mean"])["timesteps_total"]
    assert best < 1280
    assert sorted(map(steps_of, (run.path / "checkpoints").iterdir())) == [best, 1536]
    assert played(run.path).trained_steps == 1536
    assert played(run.path, "--best").trained_steps == best


def test_an_experiment_says_how_it_is_played(train, played):
    run = train("rollout={ensemble: 3, temperature: 0.5}").spec.run
    rollout = played(run.path)
    steps = [steps_of(Path(each)) for each in (rollout.checkpoint, *rollout.ensemble)]
    assert (steps, rollout.temperature) == ([256, 192, 128], 0.5)
    assert played(run.checkpoints()[0]).ensemble == ()


@pytest.mark.slow
def test_different_networks_play_together_if_they_see_the_same(train, played, cli):
    plain = train().spec.run.path
    recurrent = train(
        "config.model.custom_model_config.lstm_size=4", "config.wrappers=[time_bonus]"
    )
    assert len(played(plain, "--ensemble", recurrent.spec.run.path).ensemble) == 1
    status, printed = cli(
        "rollout", plain, "--ensemble", train("config.wrappers=[grey_scale]").spec.run.path
    )
    assert status != 0 and "cannot form an ensemble" in printed


def test_an_ensemble_averages_probabilities_and_keeps_each_member_s_state_apart():
    def member(probabilities, size):
        def act(inputs):
            state = torch.as_tensor(inputs.get("state", np.zeros((1, size)))) + size
            return (torch.tensor([probabilities]).log() + size, torch.ones(1), state)[
                : 2 + bool(size)
            ]

        return act

    ensemble = Ensemble([member([0.9, 0.1], 2), member([0.2, 0.8], 0), member([0.1, 0.9], 1)])
    logits, _, state = ensemble({"state": ensemble({})[2].numpy()})
    assert torch.allclose(logits.softmax(-1), torch.tensor([[0.4, 0.6]]))
    assert state.tolist() == [[4, 4, 2]]
