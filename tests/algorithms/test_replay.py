"""The replay buffer and the second network, in an off-policy algorithm as a user would write it."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from ray.tune.registry import register_trainable

import procgen_kit
from algorithms.batched_ppo import PPOSettings
from algorithms.replay import ReplayBuffer
from algorithms.replay.frames import distinct_planes, join_planes
from procgen_kit.rllib.batched import BatchedAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.sampling.sampler import EnvState
from procgen_kit.training.loop import train_batch

RUN = "run=Replays"


class ReplayPolicy(BatchedPolicy):
    def setup(self):
        self.replay = ReplayBuffer(self, capacity=192)
        self.target = self.copy_network()

    def learn_on_batch(self, samples):
        first_row = int(self.now)
        self.replay.add(dict(samples) | {"row": first_row + np.arange(len(samples))})
        for weight in self.model.parameters():
            weight.data += 1
        self.target.update(0.5)


class Replays(BatchedAlgorithm):
    Settings = PPOSettings
    Policy = ReplayPolicy


@pytest.fixture(autouse=True)
def _registered():
    register_trainable("Replays", Replays)


def everything(replay):
    return replay.rows(np.arange(len(replay)))


@given(
    arrays(st.sampled_from([np.uint8, np.int16]), st.sampled_from([(5, 2, 4, 6), (5, 2, 3, 4, 1)]))
)
def test_images_are_rebuilt_from_their_distinct_planes(images):
    planes, indices = distinct_planes(torch.from_numpy(images))
    assert np.array_equal(join_planes(torch.from_numpy(planes[indices])), images)
    assert len(np.unique(planes, axis=0)) == len(planes)


@pytest.mark.parametrize(("wrappers", "colours"), [("", 3), ("grey_scale, ", 1)])
def test_rows_equal_what_was_played_and_stacked_frames_are_kept_once(build, wrappers, colours):
    run = build(RUN, f"config.wrappers=[{wrappers}frame_stack: {{frames: 4}}]")
    replay = run.policy.replay
    batches = [run.policy.network.load(run.algorithm.sample()) for _ in range(3)]
    for batch in batches:
        replay.add(batch)
    order = torch.randperm(192)
    played = {key: torch.cat([batch[key] for batch in batches])[order] for key in batches[0]}
    torch.testing.assert_close(replay.rows(order), played, rtol=0, atol=0)
    assert 0.5 < replay.gib * 2**30 / (192 * 64 * 64 * colours) < 1.2


def test_the_oldest_batches_are_evicted_and_each_is_written_once(build):
    run = build(RUN, "stop.timesteps_total=1000")
    written = {}
    for _ in range(5):
        train_batch(run)
        for file in run.spec.run.replay_folder.iterdir():
            assert written.setdefault(file.name, file.stat().st_ino) == file.stat().st_ino
    assert everything(run.policy.replay)["row"].tolist() == list(range(128, 320))
    assert (len(written), len(list(run.spec.run.replay_folder.iterdir()))) == (5, 3)
    assert run.spec.run.checkpoints()[-1].stat().st_size < 64 * 64 * 64 * 3


def test_sequences_cross_batches_but_not_a_resume(train):
    train(RUN, "stop.timesteps_total=128")
    replay = train("stop.timesteps_total=192", resume=True).policy.replay
    steps = replay.sample(3000, length=3)
    rows = steps["row"].reshape(-1, steps["sequence_length"])
    assert (rows.diff() == 4).all()
    assert set(rows[:, 0].tolist()) == {*range(120), *range(128, 184)}
    steps = replay.sample_transitions(100)
    going_on = ~steps["terminateds"]
    assert torch.equal(steps["next"]["prev_actions"][going_on], steps["actions"][going_on])
    with pytest.raises(ValueError, match="no 33 consecutive steps"):
        replay.sample(1, length=33)


def test_a_resume_has_the_replay_and_the_target_and_a_restore_has_the_target(train, build, capsys):
    first = train(RUN)
    more = "stop.timesteps_total=512"
    resumed = build(more, resume=True).policy
    torch.testing.assert_close(everything(resumed.replay), everything(first.policy.replay))
    assert "Note" not in capsys.readouterr().out
    restored = build(RUN, more, restore=first.spec.run.path).policy
    assert len(restored.replay) == 0 and "without 3 of its batches" in capsys.readouterr().out
    lag = (
        first.policy.model.network.hidden.bias
        - first.policy.target.network.model.network.hidden.bias
    )
    torch.testing.assert_close(lag, torch.full((16,), 1 - 0.5**4))
    for policy in (resumed, restored):
        torch.testing.assert_close(policy.target.state_dict(), first.policy.target.state_dict())
    tuned = build(RUN, fine_tune=first.spec.run.path).policy
    torch.testing.assert_close(tuned.target.state_dict()["model"], first.policy.model.state_dict())


def test_a_checkpoint_plays_and_resumes_without_its_replay(train, cli, capfd):
    run = train(RUN).spec.run
    shutil.rmtree(run.replay_folder)
    status, printed = cli("rollout", run.path, "--episodes=1", "--debug")
    assert status == 0 and "Note" not in printed, printed
    assert len(train("stop.timesteps_total=320", resume=True).policy.replay) == 64
    assert "no longer in the run's replay/" in capfd.readouterr().out


def test_a_rollout_plays_the_average_of_the_weights_and_training_does_not(build, root):
    run = build("config.weight_average_decay=0.9", "config.lr=1e-2")
    biases = []
    for _ in range(4):
        train_batch(run)
        biases.append(run.policy.model.network.policy_head.bias.detach().clone())
    agent = procgen_kit.load(run.spec.run.path, submission=root)
    torch.testing.assert_close(agent.module.policy_head.bias.detach(), torch.stack(biases).mean(0))
    inputs = EnvState(build().envs.env).inputs
    averaged = agent.module(torch.from_numpy(inputs["obs"]))[0].softmax(1).detach()
    torch.testing.assert_close(torch.from_numpy(agent.probabilities(inputs["obs"])), averaged)
    assert not torch.allclose(run.policy.act(inputs)[0].softmax(1), averaged, atol=1e-4)
