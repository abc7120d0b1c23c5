"""TensorFlow tests. They use subprocesses, because RLlib checks for TensorFlow only once."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.metrics import read_metrics

pytestmark = pytest.mark.slow
OPTIONS = "model.custom_model_config"


def run_in_one_process(root, commands):
    """Return each command's exit status and output. One process saves slow TensorFlow imports."""
    code = (
        "import contextlib, io, json, sys; from procgen_kit.cli.main import main\n"
        "for command in json.loads(sys.argv[1]):\n"
        "    out = io.StringIO()\n"
        "    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):\n"
        "        status = main(command)\n"
        "    print('RESULT', json.dumps([status, out.getvalue()]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, json.dumps(commands)], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in re.findall("RESULT (.*)", done.stdout)]


def test_it_trains_on_the_cpu_if_only_torch_can_use_the_gpu(root, tiny, tmp_path):
    prelude = "from tests.emulated_gpu import EmulatedGpu; EmulatedGpu().__enter__()\n"
    changes = ("run=PPO", "config.model.custom_model=impala_cnn_tf", "config.num_gpus=auto")
    # An env runner starts Ray, and only then does RLlib count TensorFlow's GPUs.
    changes += ("config.num_env_runners=1", "stop.timesteps_total=64")
    flags = [f"--set={each}" for each in changes]
    command = ["train", f"-f{tiny}", f"--local-dir={tmp_path}/runs", *flags]
    code = f"{prelude}from procgen_kit.cli.main import main; raise SystemExit(main({command}))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert "TensorFlow cannot use the GPU" in printed and "Network: cpu" in printed


def test_parity_passes_and_detects_each_mismatch(root):
    small = ["parity", f"--set=config.{OPTIONS}={{channels: [16, 8], blocks: 1, hidden_size: 32}}"]
    mismatches = {
        f"{OPTIONS}.initializer=he": "initialisation .* stages.0.conv: .* `initializer`",
        f"{OPTIONS}.initializer=orthogonal": "initialisation .* `initializer`",
        f"{OPTIONS}.initializer=torch": "initialisation .* `initializer`",
        f"{OPTIONS}.bias=random": "initialisation .* stages.0.conv: .* `bias`",
        f"{OPTIONS}.padding=symmetric": "outputs .* stages.0.blocks.0.first, .* `padding`",
        f"{OPTIONS}.flatten=channels_first": "outputs .* input of hidden, .* `flatten`",
        "adam_epsilon_style=torch": "3 steps of Adam .* `adam_epsilon_style`",
        "adam_epsilon=1e-7": "3 steps of Adam .* `adam_epsilon`",
        "grad_clip=0.4": "clipped gradients .* stages.0.conv",
        "vf_clip_param=null": "loss ",
    }
    options = list(mismatches)
    agreeing = [
        ["parity"],
        # With this seed, on some CPUs, the gradients differ on the first set of frames.
        ["parity", "--set=config.seed=3"],
        [*small, *(f"--set=config.{each}" for each in (options[1], *options[3:]))],
    ]
    agreeing += [[*small, f"--set=config.{each}"] for each in options[:3:2]]
    one_sided = [
        [*small, f"--{('torch', 'tf')[i % 2]}={mismatch}"] for i, mismatch in enumerate(mismatches)
    ]
    results = run_in_one_process(root, agreeing + one_sided)
    for status, printed in results[: len(agreeing)]:
        assert status == 0 and printed.count(" agree ") == 5, printed
    for pattern, (status, printed) in zip(
        mismatches.values(), results[len(agreeing) :], strict=True
    ):
        first = next((line for line in printed.splitlines() if "DIFFER" in line), printed)
        assert status == 1 and re.match(f"  {pattern}", first), printed


def test_each_rllib_algorithm_trains_resumes_and_rolls_out(root, tiny, tmp_path):
    text = tiny.read_text().replace("    num_epochs: 2\n", "")
    tiny.write_text(text.replace("    model:\n", "    model:\n      custom_model: impala_cnn_tf\n"))
    dqn = [
        "config.fragments_per_batch=1",
        "config.learning_starts=32",
        "config.training_intensity=1",
    ]
    dqn += ["config.num_atoms=5", "config.noisy=true", "env=stacked_procgen_env"]
    runs = {
        "PPO": ["config.num_epochs=1"],
        "IMPALA": [],
        "APPO": [],
        "DQN": [*dqn, "config.num_env_runners=1"],
    }
    commands = []
    for run, more in runs.items():
        train = [
            "train",
            f"-f{tiny}",
            "--debug",
            f"--local-dir={tmp_path / run}",
            f"--set=run={run}",
        ]
        train += [f"--set={each}" for each in (*more, "stop.timesteps_total=128")]
        frozen = ["--resume", "--set=stop.timesteps_total=192", "--set=config.lr=0"]
        commands += [train, [*train, *frozen, "--rollout", "--episodes=1"]]
    small = (
        "num_envs_per_env_runner=2",
        "rollout_fragment_length=8",
        "num_epochs=1",
        "env_config.env_name=starpilot",
    )
    shipped = ["train", "-fexperiments/impala-tf.yaml", "--debug", f"--local-dir={tmp_path}"]
    shipped += ["--set=stop.timesteps_total=32", "--rollout", "--episodes=1"]
    commands.append([*shipped, *(f"--set=config.{each}" for each in small)])
    *results, refused = run_in_one_process(root, [*commands, ["validate", str(tiny)]])
    assert refused[0] != 0 and "BatchedPPO is for torch models only" in refused[1]
    for status, printed in results:
        assert status == 0 and "TensorFlow" in printed, printed
    for run in runs:
        (folder,) = tmp_path.glob(f"{run}/tiny/*")
        first, second, third = (
            Checkpoint.open(p).state()["policy"] for p in sorted(folder.glob("checkpoints/*"))
        )
        assert not all(map(np.array_equal, first["model"], second["model"]))
        # The weights were restored, and do not change because lr is 0.
        assert all(map(np.array_equal, second["model"], third["model"]))
        assert third["optimizers"][0] > second["optimizers"][0] > 0  # Adam's step count.
        assert read_metrics(folder)[-1]["timesteps_total"] == 192


FROM_2020 = """\
import types

import tensorflow as tf
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.tf_modelv2 import TFModelV2


class Old(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        given = tf.keras.Input((3,))
        shared = tf.keras.layers.Dense(5)(given)
        self.pi = tf.keras.Model(given, tf.keras.layers.Dense(num_outputs)(shared))
        self.vf = tf.keras.Model(given, tf.keras.layers.Dense(1)(shared))
        self.aside = types.SimpleNamespace(gain=tf.Variable([1.0, 1.0, 1.0]))
        self.register_variables([*self.pi.variables, *self.vf.variables, self.aside.gain])

    def forward(self, input_dict, state, seq_lens):
        x = self.aside.gain * tf.reduce_mean(tf.cast(input_dict["obs"], tf.float32), (1, 2)) / 255
        self.values = self.vf(x)[:, 0]
        if not tf.executing_eagerly():  # RLlib's one eager call at start-up has a single row.
            tf.debugging.assert_greater(tf.shape(x)[0], 1, "oneDNN is slow on a batch of one")
        return self.pi(x), state

    def value_function(self):
        return self.values


ModelCatalog.register_custom_model("old", Old)
"""


def test_2020_model_saves_each_variable_once_and_never_acts_on_a_batch_of_one(submission):
    submission.write("models/old.py", FROM_2020)
    changes = ("run=PPO", "config.model={custom_model: old}", "stop.timesteps_total=64")
    flags = ["--rollout", "--episodes=1", *(f"--set={each}" for each in changes)]
    status, printed = submission.run("--train", "--debug", *flags)
    assert status == 0 and "1 episode: return" in printed, printed
    (path,) = submission.path.glob("outputs/tiny/*/checkpoints/*")
    saved = Checkpoint.open(path).state()["policy"]["model"]
    assert sorted(each.size for each in saved) == [1, 3, 5, 5, 15, 15, 75]
    assert next(each for each in saved if each.size == 3).tolist() != [1, 1, 1]


WITH_HOOKS = """\
import tensorflow as tf
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.tf_modelv2 import TFModelV2


class Hooked(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, start=0.0):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.dense = tf.keras.Sequential([tf.keras.layers.Dense(num_outputs + 1, input_dim=3)])
        self.decayed = tf.Variable([start] * 7)

    def forward(self, input_dict, state, seq_lens):
        self.both = self.dense(tf.reduce_mean(tf.cast(input_dict["obs"], tf.float32), (1, 2)) / 255)
        masked = tf.range(self.num_outputs) == 0
        return tf.where(masked, float("-inf"), self.both[:, 1:]), state

    def value_function(self):
        return self.both[:, 0]

    def custom_loss(self, policy_loss, loss_inputs):
        return policy_loss + tf.reduce_sum(tf.square(self.decayed))

    def metrics(self):
        return {"decayed": self.decayed}


ModelCatalog.register_custom_model("hooked", Hooked)
"""


def test_each_algorithm_obeys_a_model_s_hooks_options_and_mask_and_clips_the_global_norm(
    submission,
):
    submission.write("models/hooked.py", WITH_HOOKS)
    file = submission.path / "experiments/tiny.yaml"
    file.write_text(file.read_text().replace("    num_epochs: 2\n", ""))
    shared = ["model={custom_model: hooked, custom_model_config: {start: 2.0}}"]
    shared += ["grad_clip=1e-3", "minibatch_size=64", "fragments_per_batch=1"]
    dqn = ["learning_starts=0", "training_intensity=1", "hiddens=[]", "dueling=false"]
    runs = {"PPO": ["num_epochs=1"], "IMPALA": [], "APPO": [], "DQN": dqn}
    commands = [
        [
            *("train", "--debug", f"--local-dir={run}", f"--set=run={run}"),
            *("--set=stop.timesteps_total=64", *(f"--set=config.{x}" for x in shared + own)),
        ]
        for run, own in runs.items()
    ]
    results = run_in_one_process(submission.path, commands)
    for run, (status, printed) in zip(runs, results, strict=True):
        assert status == 0, printed
        (folder,) = submission.path.glob(f"{run}/tiny/*")
        stats = read_metrics(folder)[-1]["learner"]
        assert stats["model_decayed"] == 2 and stats["grad_gnorm"] >= 3.999 * 7**0.5, run
        saved = Checkpoint.open(*folder.glob("checkpoints/*")).state()["policy"]
        assert next(each for each in saved["model"] if each.size == 7).max() < 2, run
        updates, *moments = saved["optimizers"]
        norm = np.sqrt(sum(np.square(each, dtype=float).sum() for each in moments)) / (1 - 0.9)
        assert updates == 1 and norm == pytest.approx(1e-3, rel=0.01), run
