"""Experiments, plugins and flags as they were written in 2020."""

import json
import os
import re
import sys

import gym
import numpy as np
import pytest
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.tune.registry import register_env
from torch import nn

from envs.procgen_env_wrapper import ProcgenEnvWrapper
from evaluator.documents.errors import InputError
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.runs.metrics import read_metrics

OLD = """\
old:
  run: PPO
  env: procgen_env_wrapper
  disable_evaluation_worker: True
  stop:
    timesteps_total: 192.0
  config:
    env_config: {env_name: starpilot, return_min: 0}
    use_pytorch: True
    model:
      custom_model: impala_cnn_torch
      custom_options: {channels: [4, 4], hidden_size: 8}
    num_workers: 3
    num_envs_per_worker: 2
    rollout_fragment_length: 8
    train_batch_size: 64
    sgd_minibatch_size: 32
    num_sgd_iter: 2
    vf_clip_param: 0.2
    observation_filter: NoFilter
    num_gpus: 0.3
    explore: True,
    observation_filter: "NoFilter"
    horizon: null
"""


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    (tmp_path / "old.yaml").write_text(OLD)
    return tmp_path / "old.yaml"


def test_training_uses_the_effective_2020_batch_size_and_prints_one_note(train):
    algorithm = train()
    config, (notice,) = algorithm.algorithm.settings, algorithm.spec.experiment.notes
    assert [row["timesteps_total"] for row in read_metrics(algorithm.spec.run.path)] == [96, 192]
    assert (config.num_envs, config.rollout_fragment_length, config.num_env_runners) == (6, 8, 0)
    assert (config.num_epochs, config.minibatch_size, config.vf_clip_param) == (2, 32, 0.2)
    assert "num_sgd_iter → num_epochs" in notice and "A batch is 96 steps" in notice
    assert "No effect: disable_evaluation_worker, explore, horizon, observation_filter." in notice


@pytest.mark.parametrize(("cpus", "runners"), [(3, 2), (4, 3), (64, 3)])
def test_workers_are_scaled_to_the_machine_and_the_envs_are_kept(
    experiment_from, monkeypatch, cpus, runners
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
    config = experiment_from("config.num_gpus=4").config
    assert (config.num_env_runners, config.num_envs, config.batch_size) == (runners, 6, 96)
    assert config.num_gpus == 1


def test_dqn_and_impala_keep_their_minibatch_sizes(experiment_from, tiny):
    lines = [line for line in OLD.splitlines() if "sgd" not in line and "vf_clip" not in line]
    tiny.write_text("\n".join(lines))
    impala = experiment_from("run=IMPALA", "config.train_batch_size=20").config
    assert (impala.minibatch_size, impala.batch_size) == (32, 48)
    dqn = experiment_from(
        *("run=DQN", "config.buffer_size=999", "config.exploration_config={final_epsilon: 0.1}"),
        "config.final_prioritized_replay_beta=1",
    ).config
    assert (dqn.minibatch_size, dqn.training_intensity, dqn.batch_size) == (64, 64 / 48, 1008)
    assert (dqn.replay_capacity, dqn.final_epsilon) == (999, 0.1)
    assert dqn.prioritized_replay_beta_schedule == ((0, 0.4), (20_000, 1))


def test_current_keys_take_precedence_over_2020_keys(experiment_from):
    config = experiment_from("config.num_epochs=7", "config.num_envs_per_env_runner=4").config
    assert (config.num_epochs, config.batch_size) == (7, 32)
    lstm = ("config.model.use_lstm=true", "config.model.custom_model_config.lstm_size=32")
    config = experiment_from("config.fragments_per_batch=3", "config.callbacks={}", *lstm).config
    assert (config.batch_size, config.model.custom_model_config["lstm_size"]) == (144, 32)


def test_last_value_of_a_repeated_key_is_used(experiment_from, tiny):
    tiny.write_text(f"{OLD}    num_sgd_iter: 5\n")
    experiment = experiment_from()
    assert (
        experiment.config.num_epochs == 5 and "old.yaml:25: 'num_sgd_iter'" in experiment.notes[0]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("horizon: null", "horizon: 500", "old.yaml:24: horizon is 500, but Procgen cannot end"),
        ("explore: True,", "explore: False,", "old.yaml:22: explore is 'False,'"),
        ("num_sgd_iter: 2", "num_sgd_iter: none", "old.yaml:18: num_epochs should be"),
        (
            "num_workers: 3",
            "num_workers: many",
            "old.yaml:13: num_workers should be a whole number",
        ),
        ("horizon: null", "num_env_runners: 4", "6 envs cannot be shared evenly among 4"),
        ("horizon: null", "num_sgd_itre: 1", "old.yaml:24: unknown key 'num_sgd_itre'"),
        ("horizon: null", "exploration_config: {type: Curiosity}", "cannot explore with Curiosity"),
    ],
)
def test_unsupported_settings_are_rejected_with_their_line(
    experiment_from, tiny, old, new, message
):
    tiny.write_text(OLD.replace(old, new))
    with pytest.raises(InputError, match=message):
        experiment_from()


def test_use_lstm_is_translated_and_unsupported_model_options_are_listed(build):
    algorithm = build(
        *("config.model.use_lstm=true", "config.model.lstm_cell_size=4", "config.model.dim=42"),
        *("config.model.custom_options.framestack=true", "config.model.custom_preprocessor=Mine"),
    )
    (notice,) = algorithm.spec.experiment.notes
    assert algorithm.policy.is_recurrent() and algorithm.algorithm.settings.model.max_seq_len == 20
    assert "are ignored: dim, framestack" in notice and "preprocessors are now wrappers" in notice


def test_a_network_that_differs_from_2020_s_gets_a_note_with_the_edit(experiment_from):
    (notice,) = experiment_from().notes
    edit = re.search(r"add (\{.*\}) to custom_model_config", notice)[1]
    layers = "initializer: torch, bias: random, padding: symmetric, flatten: channels_first"
    assert edit == f"{{{layers}, zero_value_head: False}}"
    edited = experiment_from(f"config.model.custom_model_config={edit}")
    assert "2020's layers" not in edited.notes[0]
    for model in ("{custom_model: null}", "{conv_filters: [[8, [8, 8], 4]]}"):
        (notice,) = experiment_from(f"config.model={model}").notes
        assert "This run uses impala_cnn_torch, a different network" in notice


def test_both_keys_of_the_beta_annealing_are_used_without_a_false_note(experiment_from, tiny):
    tiny.write_text("\n".join(x for x in OLD.splitlines() if "sgd" not in x and "vf_" not in x))
    betas = "config.prioritized_replay_beta=0.7", "config.final_prioritized_replay_beta=1"
    experiment = experiment_from("run=DQN", *betas)
    assert experiment.config.prioritized_replay_beta_schedule == ((0, 0.7), (20_000, 1))
    assert not any("Remove one" in note for note in experiment.notes)


def test_ppg_is_pointed_to_the_kit_s_ppg(experiment_from):
    with pytest.raises(InputError, match="Did you mean 'BatchedPPG'"):
        experiment_from("run=PPG")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["train", "--scheduler", "PBT"], "sweep with --method"),
        (["train", "--local-mode"], "Use --debug"),
        (["rollout", "--save-info"], "--out FILE"),
        (["rollout", "--episodes", "0"], "set number of episodes"),
    ],
)
def test_a_flag_that_is_gone_names_its_replacement(cli, arguments, advice):
    status, printed = cli(*arguments)
    assert status == 2 and advice in printed


def test_clip_rewards_true_uses_the_sign_of_rewards(build):
    rewards = build("config.clip_rewards=true", "config.wrappers=[time_bonus]").algorithm.sample()[
        "rewards"
    ]
    assert set(rewards) <= {0, 1} and rewards.any()


class Difference(gym.ObservationWrapper):
    def reset(self):
        self.last = self.env.reset()
        return self.observation(self.last)

    def observation(self, frame):
        before, self.last = self.last, frame
        return frame.astype(np.int16) - before


class ScaledReward(gym.RewardWrapper):
    def reward(self, reward):
        return reward / self.config["return_max"]


class CustomModel(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        width = model_config["custom_options"]["hidden_size"] + model_config["dim"]
        self.conv, self.heads = nn.Conv2d(12, width, 16, 16), nn.Linear(16 * width, num_outputs + 1)
        self.modes, self.custom_loss_calls = set(), 0

    def forward(self, input_dict, state, seq_lens):
        self.modes.add((bool(input_dict["is_training"]), self.training))
        x = (input_dict["obs"].float() / 255).permute(0, 1, 4, 2, 3).flatten(1, 2)
        self.out = self.heads(self.conv(x).flatten(1))
        return self.out[:, 1:], state

    def value_function(self):
        return self.out[:, 0]

    def custom_loss(self, policy_loss, loss_inputs):
        self.custom_loss_calls += 1
        return policy_loss


@pytest.mark.parametrize("env", ["stacked_procgen_env", "own_stack"])
def test_2020_envs_and_models_still_work(train, env):
    register_env(
        "own_stack",
        lambda c: gym.wrappers.FrameStack(ScaledReward(Difference(ProcgenEnvWrapper(c))), 4),
    )
    ModelCatalog.register_custom_model("own_2020", CustomModel)
    algorithm = train(f"env={env}", "config.model.custom_model=own_2020", "config.model.dim=1")
    model = algorithm.policy.model
    assert algorithm.envs.env.observation_space.shape == (4, 64, 64, 3)
    assert model.conv.out_channels == 9 and model.custom_loss_calls == 12
    assert {(False, False), (True, True)} <= model.modes


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os\nfrom ray.rllib.agents.ppo import ppo", ":2: ray.rllib.agents is now"),
        (
            "from ray.rllib.agents.trainer_template import build_trainer",
            ":1: build_trainer was removed",
        ),
        (
            "from ray.rllib.agents.dqn.dqn_torch_model import *\nfrom ray.rllib.agents import a3c",
            ":2: ray.rllib.agents is now",
        ),
        (
            "from models.impala_cnn_torch import ConvSequence",
            ":1: ImportError: cannot import name 'ConvSequence'",
        ),
    ],
)
def test_rllib_0_8_plugin_error_gives_the_line_and_the_replacement(
    tmp_path, monkeypatch, code, message
):
    import algorithms

    (tmp_path / "algorithms").mkdir()
    monkeypatch.setattr(
        algorithms, "__path__", [*algorithms.__path__, str(tmp_path / "algorithms")]
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "algorithms/old.py").write_text(f"{code}\nregister_trainable('Old', None)")
    with pytest.raises(InputError) as error:
        PluginRegistry(tmp_path).load(PluginKind.ALGORITHM, "Old")
    assert f"algorithms/old.py{message}" in str(error.value)


@pytest.mark.slow
def test_custom_algorithms_are_found_in_their_registry(submission):
    code = "def mine():\n    from .batched_ppo import BatchedPPO\n    return BatchedPPO\n"
    submission.write("algorithms/registry.py", code + "CUSTOM_ALGORITHMS = {'custom/Mine': mine}")
    status, printed = submission.run_warm("validate", "--set=run=custom/Mine")
    assert status == 0 and "custom/Mine with impala_cnn_torch" in printed


@pytest.mark.slow
def test_the_old_flags_train_and_roll_out(cli, tmp_path):
    config = {"env_config": {"env_name": "starpilot"}, "num_workers": 0, "num_sgd_iter": 1}
    config |= {"rollout_fragment_length": 16, "train_batch_size": 32}
    status, printed = cli(
        *("train", "--run", "PPO", "--env", "procgen_env_wrapper", "--config", json.dumps(config)),
        *(
            "--stop",
            '{"timesteps_total": 64}',
            "--checkpoint-freq",
            "1",
            "--torch",
            "-vv",
            "--debug",
        ),
        *("--ray-num-gpus", "0", "--ray-memory", "1500000000", "--upload-dir", "s3://mine"),
        *("--checkpoint-at-end", "--keep-checkpoints-num", "2"),
    )
    assert (
        status == 0
        and "no effect: --ray-memory, --upload-dir, -vv, --checkpoint-at-end. Nothing" in printed
    )
    first, last = sorted(tmp_path.glob("outputs/default/*/checkpoints/*"))
    status, printed = cli(
        *("rollout", last, "--run", "PPO", "--env", "procgen_env_wrapper", "--episodes", "1"),
        *("--steps", "0", "--track-progress"),
        *("--no-render", "--config", '{"env_config": {"num_levels": 3}, "num_workers": 0}'),
    )
    assert status == 0 and "levels 0 to 2" in printed and first.name == "step-000000032.npz"
