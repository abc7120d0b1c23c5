"""Every included experiment trains and rolls out, and every included plugin is used by one."""

import json
import re
from pathlib import Path

import pytest

from procgen_kit.plugins.scan import PluginKind, plugin_files, registrations
from procgen_kit.runs.metrics import read_metrics

FILES = sorted((Path(__file__).parents[2] / "experiments").glob("*.yaml"))
FILES = [path for path in FILES if path.stem != "impala-tf"]  # See tests/rllib/test_tensorflow.py.


def shrunk(config):
    """Return the overrides that make an experiment's batches small."""
    small = {"num_envs_per_env_runner": 2, "rollout_fragment_length": 8, "num_epochs": 1}
    small |= {"aux_interval": 2, "num_cpus_for_main_process": 1}
    small |= {"fragments_per_batch": 1, "learning_starts": 8, "minibatch_size": 16}
    overrides = [f"config.{key}={value}" for key, value in small.items() if hasattr(config, key)]
    return [*overrides, "config.env_config.env_name=starpilot"]


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda path: path.stem)
def test_experiment_trains_and_rolls_out(cli, experiment_from, tmp_path, file):
    overrides = shrunk(experiment_from(path=file).config)
    overrides += ["stop.timesteps_total=64"]
    flags = ("--debug", "--seed=0", "--rollout", "--episodes=1")
    status, printed = cli("train", "-f", file, *flags, *(f"--set={each}" for each in overrides))
    assert status == 0 and "1 episode: return" in printed, printed
    # The network did not fall back to a slower execution config, and no plugin got a note.
    assert not re.search(r"Note: (?!a full replay buffer|RLlib no longer)", printed), printed
    (run,) = tmp_path.glob("outputs/*/*")
    last = read_metrics(run)[-1]
    assert last["timesteps_total"] == 64
    if file.stem == "random":  # The only algorithm that makes no updates.
        assert last["learner"] == {}
    else:
        assert last["learner"]["grad_gnorm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda path: path.stem)
def test_experiment_trains_resumes_and_rolls_out_on_a_gpu(
    cli, experiment_from, tmp_path, emulated_gpu, file
):
    config = experiment_from(path=file).config
    flags = [f"--set={each}" for each in shrunk(config)]
    steps = 32 * max(1, config.num_env_runners)
    for more in (["--seed=1"], ["--resume"]):
        limit = steps * (2 if "--resume" in more else 1)
        status, printed = cli(
            "train", "-f", file, "--debug", *flags, f"--set=stop.timesteps_total={limit}", *more
        )
        assert status == 0 and "Network: cuda" in printed and "switching" not in printed, printed
    (run,) = tmp_path.glob("outputs/*/*")
    last = read_metrics(run)[-1]
    assert last["timesteps_total"] == limit and bool(last["learner"]) == (file.stem != "random")
    emulated_gpu.reset_counts()
    level = ("env_name=jumper", "start_level=5", "num_levels=1")  # Its episodes take one step.
    flags = [f"--set=config.env_config.{each}" for each in level]
    status, printed = cli("rollout", run, "--episodes=1", "--seed=0", *flags)
    assert status == 0 and "1 episode: return" in printed, printed
    assert emulated_gpu.launches["convolution"] or file.stem == "random"


def test_every_shipped_plugin_is_used_by_an_experiment(root, experiment_from):
    used = json.dumps([experiment_from(path=file).resolved() for file in FILES])
    if "impala_cnn_tf" in (root / "experiments/impala-tf.yaml").read_text():
        used += '"impala_cnn_tf"'
    shipped = [found for path in plugin_files(root) for found in registrations(path)]
    unused = [
        name
        for kind, name, _ in shipped
        if kind is not PluginKind.CALLBACKS and f'"{name}"' not in used
    ]
    assert len(shipped) > 20 and unused == []
