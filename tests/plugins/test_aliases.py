"""Plugins that use 2020's names run unedited. Each test has its own process, as aliases last."""

import re
import subprocess
import sys

import pytest

from procgen_kit.plugins.advice import porting_advice
from procgen_kit.runs.checkpoints import Checkpoint

OLD_ENV = """\
import numpy as np
from procgen import ProcgenEnv
from procgen.env import ENV_NAMES
from ray.rllib.env.atari_wrappers import FrameStack
from ray.tune.registry import register_env

from envs.procgen_env_wrapper import ProcgenEnvWrapper

def create(config):
    game = ProcgenEnvWrapper(config)
    assert game.env_name in ENV_NAMES and len(ENV_NAMES) == np.int(16)
    return FrameStack(game, 3)

register_env("old", create)
"""

OLD_TORCH = """\
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.visionnet_v1 import _get_filter_config
from ray.rllib.models.torch.recurrent_torch_model import RecurrentTorchModel
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.utils import try_import_tf, try_import_torch
from ray.rllib.utils.framework import get_activation_fn

tf = try_import_tf()
torch, nn = try_import_torch()

class Old(TorchModelV2, nn.Module):
    def __init__(self, space, *rest):
        TorchModelV2.__init__(self, space, *rest)
        nn.Module.__init__(self)
        assert not tf and issubclass(RecurrentTorchModel, TorchModelV2)
        self.conv, self.last = nn.Conv2d(space.shape[-1], 2, 32, 32), nn.Linear(8, 16)

    def forward(self, input_dict, state, seq_lens):
        x = self.conv(input_dict["obs"].float().permute(0, 3, 1, 2).contiguous() / 255)
        self.both = self.last(get_activation_fn("relu", "torch")()(x.view(len(x), -1)))
        return self.both[:, 1:], state

    def value_function(self):
        return self.both[:, 0]

ModelCatalog.register_custom_model("old", Old)
"""

OLD_TENSORFLOW = """\
from ray.rllib.agents.dqn.distributional_q_tf_model import DistributionalQTFModel
from ray.rllib.models import ModelCatalog
from ray.rllib.utils.framework import try_import_tf

tf = try_import_tf()
_, _, version = try_import_tf()

class Old(DistributionalQTFModel):
    def __init__(self, space, actions, outputs, config, name, **keywords):
        super().__init__(space, actions, outputs, config, name, **keywords)
        frames = tf.keras.layers.Input(space.shape)
        x = tf.keras.layers.GlobalAveragePooling2D()(tf.log(frames + 1))
        assert [size.value for size in x.shape[1:]] == [3]
        x = tf.keras.layers.Dense(x.get_shape()[-1].value * config["custom_options"]["times"])(x)
        self.base = tf.keras.Model(frames, tf.keras.layers.Dense(outputs)(x))
        self.register_variables(self.base.variables)

    def forward(self, input_dict, state, seq_lens):
        return self.base(tf.cast(input_dict["obs"], tf.float32)), state

ModelCatalog.register_custom_model("old", Old)
"""


@pytest.fixture
def old_torch(submission):
    submission.write("envs/old.py", OLD_ENV)
    submission.write("models/old.py", OLD_TORCH)
    file = submission.path / "experiments/tiny.yaml"
    text = file.read_text().replace("  run:", "  env: old\n  run:")
    file.write_text(re.sub("custom_model_config: .*", "custom_model: old", text))
    return submission


def saved_weights(submission):
    *_, last = sorted(submission.path.glob("outputs/tiny/*/checkpoints/*"))
    return Checkpoint.open(last).state()["policy"]["model"]


@pytest.mark.parametrize(
    "flag", ["--debug", pytest.param("--set=config.num_env_runners=1", marks=pytest.mark.slow)]
)
def test_an_old_env_and_torch_model_train_and_roll_out(old_torch, flag):
    status, printed = old_torch.run_warm("train", flag, "--rollout", "--episodes=1")
    assert status == 0 and "calls view() on a feature map" in printed, printed
    assert saved_weights(old_torch)["conv.weight"].shape[1] == 9


@pytest.mark.slow
def test_they_run_under_the_judge_too(old_torch):
    old_torch.reuse_environment()
    flags = "--preset=smoke", "--games=starpilot", "--steps=128"
    status, printed = old_torch.run("--evaluate", *flags)
    assert status == 0, printed


@pytest.mark.slow
def test_an_old_tensorflow_model_trains(submission):
    submission.write("models/old.py", OLD_TENSORFLOW)
    file = submission.path / "experiments/tiny.yaml"
    file.write_text(file.read_text().replace("num_epochs: 2", "learning_starts: 0"))
    flags = ["run=DQN", "config.model={custom_model: old, custom_model_config: {times: 2}}"]
    flags += ["config.fragments_per_batch=1", "config.training_intensity=1"]
    status, printed = submission.run("--train", "--debug", *(f"--set={each}" for each in flags))
    assert status == 0 and "did not change" not in printed, printed
    assert (3, 6) in [each.shape for each in saved_weights(submission)]

    code = "import tensorflow as tf\ntf.log\nregister_custom_model('new', None)"
    submission.write("models/new.py", code)
    status, printed = submission.run("validate", "--set=config.model.custom_model=new")
    assert status == 2 and "models/new.py:2" in printed and "write tf.compat.v1.log" in printed


@pytest.mark.slow
def test_the_shipped_plugins_bring_no_alias_into_force(root):
    code = (
        "import sys, numpy; from procgen_kit.cli.main import main\n"
        "main(['validate', '--set=env=no_such_env'])\n"  # An unknown name loads every plugin.
        "from ray.rllib.utils import try_import_tf\n"
        "old = {'ray.rllib.agents', 'ray.rllib.env.atari_wrappers'} & sys.modules.keys()\n"
        "print(type(try_import_tf()).__name__, len(old), 'float' in vars(numpy))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert output.splitlines()[-1] == "tuple 0 False"


def test_a_package_that_hides_a_plugin_file_is_named(submission):
    submission.write("algorithms/batched_ppo/__init__.py", "")
    status, printed = submission.run_warm("validate")
    assert status == 2 and "the package algorithms/batched_ppo/ hides this file" in printed


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (
            "cannot import name 'conv_layer' from 'models.impala_cnn_tf'",
            "models.impala_cnn_tf_2020",
        ),
        ("KeyError: 'new_obs'", "no column new_obs"),
        ("No module named 'ray.rllib.optimizers'", "RLlib no longer has it"),
    ],
)
def test_a_common_error_gets_its_edit(error, advice):
    assert advice in porting_advice(error)
