"""Limits, checkpoints and resuming: what `KitAlgorithm` promises for every algorithm."""

import math

import gymnasium
import numpy as np
import pytest
import torch
import tree
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.tune.registry import register_env, register_trainable
from torch import nn

from algorithms.batched_ppo import BatchedPPO, PPOPolicy
from evaluator.documents.errors import Failure, InputError
from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import Progress
from procgen_kit.sampling.batched import BatchedProcgen, BatchedWrapper
from procgen_kit.sampling.single import ProcgenEnv
from procgen_kit.training.loop import train_batch

both = pytest.mark.parametrize("run", ["run=BatchedPPO", "run=PPO"])


class Repeat(BatchedWrapper):
    calls = 0

    def step(self, actions):
        self.calls += 1
        return [self.env.step(actions) for _ in range(3)][-1]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Poison(BatchedWrapper):
    calls = 0

    def step(self, actions):
        frames, rewards, ends = self.env.step(actions)
        self.calls += 1
        return frames, rewards + (math.nan if self.calls > 40 else 0), ends


class CountingPolicy(PPOPolicy):
    updates = 0

    def learn_on_batch(self, samples):
        self.updates += 1
        return super().learn_on_batch(samples)

    def state_dict(self):
        return super().state_dict() | {"updates": self.updates}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.updates = state["updates"]


class CountingPPO(BatchedPPO):
    Policy = CountingPolicy


class CountingCallbacks(Callbacks):
    episodes = 0

    def on_episode_end(self, episode):
        self.episodes += 1
        return {"length": episode.steps}

    def on_batch(self, batch):
        return {"rows": len(batch["actions"])}

    def on_result(self, result):
        return {"episodes": self.episodes, "twice": 2 * result["custom_metrics"]["rows"]}

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class PlainModelV2(TorchModelV2, nn.Module):
    """Callbacks in the 2020 style: the class takes no options. It records each call."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, num_outputs + 1))
        self.seen = set()

    def forward(self, input_dict, state, seq_lens):
        frames = input_dict["obs"]["frame"]
        self.seen.add((frames.dtype, input_dict["is_training"], self.training))
        self.out = self.layers(frames.float().mean((1, 2)) / 255)
        return self.out[:, 1:], state

    def value_function(self):
        return self.out[:, 0]


def in_a_dict(config):
    env = ProcgenEnv(config)
    space = gymnasium.spaces.Dict({"frame": env.observation_space})
    return gymnasium.wrappers.TransformObservation(env, lambda frame: {"frame": frame}, space)


@pytest.fixture(autouse=True, scope="module")
def _plugins():
    register_env("repeat", lambda config: Repeat(BatchedProcgen(config)))
    register_env("poison", lambda config: Poison(BatchedProcgen(config)))
    register_env("in_a_dict", in_a_dict)
    register_trainable("CountingPPO", CountingPPO)
    register_callbacks("counting", CountingCallbacks)
    ModelCatalog.register_custom_model("plain", PlainModelV2)


def saved_steps(algorithm):
    return [Checkpoint.open(path).steps for path in algorithm.spec.run.checkpoints()]


def reason(algorithm):
    return Progress.read(algorithm.spec.run).reason


@both
@pytest.mark.parametrize(("limit", "steps"), [(128, 128), (191, 128), (43, 40)])
def test_training_stops_before_its_step_limit_having_learnt(train, run, limit, steps):
    algorithm = train(run, f"stop.timesteps_total={limit}", "checkpoint_freq=0")
    assert (saved_steps(algorithm), reason(algorithm)) == ([steps], "timesteps_total")
    assert read_metrics(algorithm.spec.run.path)[-1]["learner"]["grad_gnorm"] > 0


@both
@pytest.mark.parametrize(("limit", "steps"), [(500, 384), (100, 100)])
def test_steps_are_the_engines_under_action_repeat(train, run, limit, steps):
    algorithm = train(run, "env=repeat", f"stop.timesteps_total={limit}")
    assert saved_steps(algorithm)[-1] == steps


@both
def test_the_time_limit_cuts_into_an_update_and_still_saves(train, run):
    algorithm = train(run, "stop.time_total_s=5", "config.num_epochs=1e4")
    (path,) = algorithm.spec.run.checkpoints()
    assert reason(algorithm) == "time_total_s"
    assert Checkpoint.open(path).steps <= 64
    assert Checkpoint.open(path).state()["tally"]["seconds"] < 5


def test_other_limits(train):
    assert saved_steps(train("stop.training_iteration=2")) == [64, 128]
    window = "config.metrics_num_episodes_for_smoothing=3"
    algorithm = train("stop={episode_reward_mean: 0}", window)
    assert reason(algorithm) == "episode_reward_mean" and algorithm.counters.episodes >= 3


def test_only_the_latest_checkpoints_are_kept(train):
    algorithm = train("stop.timesteps_total=448", "checkpoint_freq=2", "keep_checkpoints_num=3")
    assert saved_steps(algorithm) == [256, 384, 448]


@both
def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(build, run):
    algorithm = build(run, "env=poison")
    with pytest.raises(Failure, match=r"NaN or infinity in .* at step 192"):
        for _ in range(4):
            train_batch(algorithm)
    assert saved_steps(algorithm) == [64, 128]
    saved = Checkpoint.open(algorithm.spec.run.checkpoints()[-1]).state()["policy"]["model"]
    assert all(weight.isfinite().all() for weight in saved.values())


def live_state(algorithm):
    """Read from the objects themselves, not through the methods under test."""
    policy, normaliser = algorithm.policy, algorithm.envs.env.env
    adam = policy._optimizers[0]
    return {
        "weights": list(policy.model.parameters()),
        "adam": [adam.state[weight] for weight in policy.model.parameters()],
        "normaliser": vars(normaliser._moments),
        "own": (normaliser.env.calls, algorithm.callbacks.episodes, getattr(policy, "updates", 0)),
        "kl_coeff": getattr(policy, "kl_coeff", 0),
        "counters": (
            algorithm.counters.steps,
            algorithm.counters.iteration,
            algorithm.counters.episodes,
        ),
        "next draws": (torch.rand(1), np.random.rand()),
    }


@pytest.mark.parametrize("run", ["run=CountingPPO", "run=PPO"])
def test_a_resume_restores_all_state(train, build, run):
    first = train(
        *(run, "env=repeat", "config.callbacks=counting", "stop.timesteps_total=960"),
        *("config.normalize_rewards=true", "config.clip_rewards=10"),
    )
    before, seconds = live_state(first), Progress.read(first.spec.run).seconds
    assert before["adam"][0]["step"] == 20

    resumed = build("stop.timesteps_total=1152", resume=True)
    tree.map_structure(
        np.testing.assert_array_equal,
        *(
            tree.map_structure(lambda x: x.detach() if torch.is_tensor(x) else x, state)
            for state in (before, live_state(resumed))
        ),
    )
    assert train_batch(resumed)["done"]
    rows = read_metrics(first.spec.run.path)
    assert [row["timesteps_total"] for row in rows] == list(range(192, 1153, 192))
    assert rows[-1]["time_total_s"] > seconds


def test_a_resume_plays_new_levels(build):
    first = build()
    opening = first.envs.env.reset()
    train_batch(first)
    assert (build(resume=True).envs.env.reset() != opening).any()


def test_a_resume_applies_changed_settings_and_keeps_earlier_overrides(train):
    train("config.entropy_coeff=0.5")
    changes = ("config.lr=1e-4", "config.adam_epsilon=0.5", "config.num_envs_per_env_runner=2")
    resumed = train("stop.timesteps_total=288", *changes, resume=True)
    last = read_metrics(resumed.spec.run.path)[-1]
    assert (last["timesteps_total"], last["learner"]["cur_lr"]) == (288, 1e-4)
    assert (
        last["learner"]["entropy_coeff"]
        == resumed.policy.model_optimizer.parts[0].param_groups[0]["eps"]
        == 0.5
    )


@pytest.mark.parametrize(
    "change",
    [
        *("run=PPO", "env=repeat", "config.seed=2", "config.env_config.env_name=maze"),
        *("config.env_config.num_levels=200", "config.model.custom_model_config.hidden_size=8"),
    ],
)
def test_a_resume_refuses_by_name_what_it_cannot_apply(build, change):
    build()
    with pytest.raises(InputError, match=f"--set {change}: {change.partition('=')[0]} was"):
        build(change, resume=True)


def test_a_resume_finds_the_run_of_the_game_asked_for(build):
    maze = build("config.env_config.env_name=maze").spec.run
    latest = build().spec.run
    assert build(resume=True).spec.run == latest
    assert build("config.env_config.env_name=maze", resume=True).spec.run == maze


def test_a_run_that_failed_to_start_is_not_the_one_resumed(train, cli, tiny):
    good = train("stop.timesteps_total=16").spec.run
    flags = ("--local-dir", good.path.parents[1], "--set=config.wrappers=[frame_stack]")
    status, printed = cli("train", "-f", tiny, "--debug", "--set=env=in_a_dict", *flags)
    assert status == 1 and "takes one" in printed
    resumed = train("stop.timesteps_total=40", resume=True)
    assert (resumed.spec.run, saved_steps(resumed)) == (good, [16, 40])


def test_a_restore_starts_a_new_run_which_may_be_on_another_game(train, build):
    first = train()
    with pytest.raises(InputError, match="Raise timesteps_total to 320"):
        build(restore=first.spec.run.path)
    second = build("config.env_config.env_name=maze", "stop={}", restore=first.spec.run.path)
    again = build(resume=True)  # As if the run was killed before its first checkpoint.
    assert again.spec.run == second.spec.run != first.spec.run
    for algorithm in (second, again):
        assert algorithm.counters.steps == 256
        torch.testing.assert_close(*(a.policy.model.state_dict() for a in (first, algorithm)))


@both
def test_callbacks_add_their_numbers(train, run):
    algorithm = train(run, "config.callbacks=counting", "stop.timesteps_total=640")
    rows = read_metrics(algorithm.spec.run.path)
    last = rows[-1]["custom_metrics"]
    assert (last["rows"], last["twice"], last["episodes"]) == (64, 128, rows[-1]["episodes_total"])
    first = next(row for row in rows if row["episodes_total"])
    episodes = list(algorithm.counters.recent)
    earliest = {each.slot: each.steps for each in reversed(episodes)}.values()
    lengths = sorted(earliest)[: first["episodes_total"]]
    assert first["custom_metrics"]["length"] == pytest.approx(sum(lengths) / len(lengths))


@both
def test_the_periodic_test_is_logged_and_leaves_training_as_it_was(train, run):
    levels = (run, "config.env_config.num_levels=5")
    tested = train(*levels, "config.evaluation_interval=2", "config.evaluation_duration=2")
    rows, plain = (read_metrics(each.spec.run.path) for each in (tested, train(*levels)))
    assert ["evaluation" in row for row in rows] == [False, True, False, True]
    assert rows[-1]["evaluation"]["episode_len_mean"] > 0 and rows[-1]["timesteps_total"] == 256
    assert rows[-1]["learner"] == plain[-1]["learner"]


@both
def test_a_plain_model_v2_trains_on_uint8_dict_observations(train, run):
    model = train(run, "env=in_a_dict", "config.model={custom_model: plain}").policy.model
    assert model.layers[0].num_batches_tracked >= 16
    if run == "run=BatchedPPO":
        assert model.seen == {(torch.uint8, False, False), (torch.uint8, True, True)}


def test_training_on_past_the_end_of_the_learning_rate_is_refused(
    train, build, tiny, experiment_from
):
    tiny.write_text(f"{tiny.read_text()}    lr_schedule: [[0, 1e-3], [256, 0]]\n")
    run, longer = train().spec.run, "stop.timesteps_total=512"
    for how in ({"resume": True}, {"restore": run.path}):
        with pytest.raises(InputError, match=r"tiny.yaml:17: lr_schedule is 0 from 256 steps on"):
            build(longer, **how)
    assert "Nothing is learnt in between" in experiment_from(longer).notes[0]
    assert train(longer, "config.lr=1e-4", restore=run.path).counters.steps == 512


def test_a_run_that_takes_no_step_fails(cli, tiny):
    status, printed = cli("train", "-f", tiny, "--debug", "--set=stop.time_total_s=1e-3")
    assert status == 1 and "took no step: stop.time_total_s came first" in printed
