"""Sampling with several env runners, and with double-buffered envs."""

import os

import numpy as np
import pytest
import torch

from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.training.loop import train_batch

TWO = "config.num_env_runners=2"
spread = pytest.mark.parametrize(
    "how",
    [[TWO], ["config.overlap_sampling=true", "config.num_envs_per_env_runner=8"]],
    ids=["runners", "halves"],
)


@spread
def test_a_batch_is_whole_and_of_the_latest_weights(build, how):
    algorithm = build(*how, "config.lr=0.01", "stop.timesteps_total=1e6")
    train_batch(algorithm)
    policy = algorithm.policy
    batch = policy.network.load(algorithm.algorithm.sample())
    logits, values = policy.act(batch)
    torch.testing.assert_close(batch["action_dist_inputs"], logits, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(batch["vf_preds"], values, rtol=1e-4, atol=1e-5)
    first = {name: policy.by_time(column).clone() for name, column in batch.items()}
    assert (first["obs"].shape, first["obs"].dtype) == ((16, 8, 64, 64, 3), torch.uint8)
    assert torch.equal(first["values_bootstrapped"][:-1], first["vf_preds"][1:])
    assert torch.equal(first["prev_actions"][1:], (first["actions"] * ~first["terminateds"])[:-1])
    following = torch.as_tensor(algorithm.algorithm.sample()["vf_preds"][:8])
    torch.testing.assert_close(first["values_bootstrapped"][-1], following)


@pytest.mark.parametrize(("levels", "distinct"), [(1, 1), (0, 8)])
def test_runners_draw_their_own_levels_from_the_same_set(build, levels, distinct):
    algorithm = build(TWO, f"config.env_config={{env_name: maze, num_levels: {levels}}}")
    assert len(np.unique(algorithm.algorithm.sample()["obs"][:8], axis=0)) == distinct


@pytest.mark.slow
@spread
def test_the_limit_holds_and_each_parts_normaliser_is_resumed(train, build, how):
    first = train(*how, "config.rollout_fragment_length=64", "stop.timesteps_total=1500")
    rows = read_metrics(first.spec.run.path)
    assert [row["timesteps_total"] for row in rows] == [512, 1024]
    assert {episode.slot // 4 for episode in first.counters.recent} == {0, 1}
    saved = first.envs.wrapper_states()["NormalizeRewards"]
    assert len(saved) == 2 and saved[0] != saved[1]

    resumed = build("stop.timesteps_total=1536", resume=True)
    assert resumed.envs.wrapper_states()["NormalizeRewards"] == saved
    assert train_batch(resumed)["done"]
    counts = [each["count"] for each in resumed.envs.wrapper_states()["NormalizeRewards"]]
    assert counts == pytest.approx([768, 768])


def test_train_batch_size_is_shared_among_the_runners(experiment_from):
    keys = "config.rollout_fragment_length=auto", "config.train_batch_size=80"
    assert experiment_from(TWO, *keys).config.rollout_fragment_length == 10


@pytest.mark.slow
def test_rllibs_ppo_learns_from_all_the_runners(train):
    algorithm = train(TWO, "run=PPO", "stop.timesteps_total=1024")
    assert {episode.slot // 4 for episode in algorithm.counters.recent} == {0, 1}


TELLS = """\
import os
from ray.tune.registry import register_env
from procgen_kit.sampling.batched import BatchedProcgen, BatchedWrapper

class Tells(BatchedWrapper):
    calls, actions = 0, 0

    def step(self, actions):
        self.calls, self.actions = self.calls + 1, self.actions + int(actions.sum())
        assert self.calls < 40, "a runner's own fault"
        return self.env.step(actions)

    def state_dict(self):
        return {"process": os.getpid(), "actions": self.actions}

    def load_state_dict(self, state):
        pass

register_env("tells", lambda config: Tells(BatchedProcgen(config)))
"""


@pytest.mark.slow
def test_more_runners_than_cpus_sample_in_rays_workers_and_a_fault_there_is_told(submission):
    submission.write("envs/tells.py", TELLS)
    runners = min(os.cpu_count(), 2) + 1
    status, printed = submission.run_warm(
        *("--train", "--set=env=tells", f"--set=config.num_env_runners={runners}"),
        "--set=stop.timesteps_total=1e6",
    )
    assert status == 1 and f"{runners} runners, each with 4 envs" in printed, printed
    assert "envs/tells.py:10: AssertionError: a runner's own fault" in printed
    assert "Traceback" not in printed and submission.survivors() == []
    last = Checkpoint.open(max(submission.path.glob("outputs/**/*.npz")))
    states = last.state()["wrappers"]["Tells"]
    assert last.steps == 2 * 16 * 4 * runners
    assert len({s["process"] for s in states}) == len({s["actions"] for s in states}) == runners
