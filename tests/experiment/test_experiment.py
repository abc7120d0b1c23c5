import pytest
import yaml
from ray.rllib.models import ModelCatalog
from ray.tune.registry import register_env, register_trainable

from algorithms.batched_ppo import BatchedPPO, PPOSettings
from evaluator.documents.errors import InputError
from models.impala_cnn_torch import ImpalaCNN
from procgen_kit.experiment.file import read_experiment
from procgen_kit.experiment.options import Options, takes
from procgen_kit.sampling.batched import BatchedProcgen


def test_baseline_file_matches_the_defaults_and_the_published_hyperparameters(
    root, experiment_from
):
    config = experiment_from(path=root / "experiments/impala-baseline.yaml").config
    assert config == PPOSettings(env_config=config.env_config, model=config.model)
    assert (config.batch_size, config.minibatch_size, config.num_epochs) == (16384, 2048, 3)


def test_every_shipped_experiment_is_valid(root, experiment_from):
    paths = list(root.glob("experiments/*[!f].yaml"))  # impala-tf.yaml needs a separate process.
    assert paths and [experiment_from(path=p).name for p in paths] == [p.stem for p in paths]


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("num_epochs:", "num_epoch:", 13, "unknown key 'num_epoch'. Did you mean 'num_epochs'?"),
        ("timesteps_total", "timestep_total", 4, "Did you mean 'timesteps_total'?"),
        ("  stop:", "  stpo:", 3, "Did you mean 'stop'?"),
        ("starpilot", "starpilt", 8, "no game named 'starpilt'. Did you mean 'starpilot'?"),
        ("starpilot", "starpilot\n      num_level: 200", 9, "Did you mean 'num_levels'?"),
        ("env_name: starpilot", "num_levels: 0", 7, "env_name is missing"),
        ("BatchedPPO", "BatchPPO", 2, "no algorithm named 'BatchPPO'. Did you mean 'BatchedPPO'?"),
        ("  stop:", "  env: procgen_wrapper\n  stop:", 3, "Did you mean 'procgen_env_wrapper'?"),
        ("model:", "model:\n      custom_model: impala_cnn_troch", 10, "'impala_cnn_torch'?"),
        ("hidden_size", "hiden_size", 10, "Did you mean 'hidden_size'?"),
        ("[4, 4]", "[4, 0]", 10, "channels.1 should be greater than 0, not 0."),
        ("[4, 4]", "[4, 4], blocks: [1, x]", 10, "blocks.1 should be a valid integer, not 'x'."),
        ("[4, 4]", "[4, 4], centre_gain: [4, x, 4]", 10, "centre_gain.1 should be a valid number"),
        ("seed: 1", "callbacks: example", 6, "no callbacks named 'example'"),
        ("seed: 1", "gamma: 1.5", 6, "gamma should be less than or equal to 1, not 1.5."),
        ("seed: 1", "lr: fast", 6, "lr should be a valid number, not 'fast'."),
        ("seed: 1", "lr: .nan", 6, "lr should be a finite number"),
        ("seed: 1", "grad_clip: true", 6, "grad_clip should be a number, not true."),
        ("seed: 1", "lr_schedule: [[5, 1], [0, 0]]", 6, "pairs in order"),
        ("seed: 1", "lr_schedule: [5, 1]", 6, "should be a list"),
        ("seed: 1", "num_env_runners: -1", 6, "num_env_runners"),
        ("seed: 1", "train_batch_size: 100", 5, "4 × 16 = 64"),
        ("num_gpus: 0", "num_gpus: many", 15, "be a valid number or be 'auto', not 'many'"),
        ("256", "2.5", 4, "timesteps_total should be a valid integer, not 2.5."),
        ("256", "3", 4, "Raise it to 4 or more"),
    ],
)
def test_errors_report_the_line_and_the_fix(tiny, experiment_from, old, new, line, message):
    tiny.write_text(tiny.read_text().replace(old, new))
    with pytest.raises(InputError) as error:
        experiment_from()
    assert str(error.value).startswith(f"{tiny}:{line}: ")
    assert message in str(error.value)


def test_every_missing_plugin_is_named_at_once(experiment_from):
    with pytest.raises(InputError, match=r"(?s)'MyPPG'.*'stacked'.*'wide'"):
        experiment_from("run=MyPPG", "env=stacked", "config.model.custom_model=wide")


def test_letter_case_does_not_matter(tiny, experiment_from):
    clean = experiment_from("config.lambda=0.5")
    tiny.write_text(tiny.read_text().upper().replace("TINY", "tiny"))
    assert experiment_from("config.Lambda_=0.5") == clean


def test_overrides_set_nested_keys_and_errors_name_the_override(experiment_from):
    experiment = experiment_from("config.lr=1e-4", "config.model.custom_model_config.channels=[8]")
    assert experiment.config.lr == 1e-4
    options = experiment.config.model.custom_model_config
    assert (options["channels"], options["hidden_size"]) == ([8], 16)
    with pytest.raises(InputError, match=r"^--set config.lrr=1: unknown key 'lrr'"):
        experiment_from("config.lrr=1")
    with pytest.raises(InputError, match="write KEY=VALUE"):
        experiment_from("config.lr")
    with pytest.raises(InputError, match="seed is a value, with no keys beneath it"):
        experiment_from("config.seed.a=1")


def test_train_batch_size_sets_the_fragment_length(experiment_from):
    config = experiment_from("config.rollout_fragment_length=auto", "config.train_batch_size=128")
    assert config.config.rollout_fragment_length == 32


def test_overriding_lr_drops_the_schedule_in_the_file(root, experiment_from):
    cpu = root / "experiments/cpu.yaml"
    assert experiment_from("config.gamma=0.9", path=cpu).config.lr_schedule
    constant = experiment_from("config.LR=1e-4", path=cpu)
    assert (constant.config.lr, constant.config.lr_schedule, constant.notes) == (1e-4, None, ())

    both = ["config.lr_schedule=[[0, 1]]", "config.lr=1e-4"]
    for flags in (both, both[::-1]):
        experiment = experiment_from(*flags, path=cpu)
        (note,) = experiment.notes
        assert experiment.config.lr_schedule and "lr has no effect when lr_schedule is set" in note


def test_resolved_experiment_round_trips_through_yaml(tmp_path, experiment_from):
    experiment = experiment_from("config.lr_schedule=[[0, 1e-3], [8e6, 0]]")
    (tmp_path / "again.yaml").write_text(yaml.safe_dump({"tiny": experiment.resolved()}))
    assert experiment_from(path=tmp_path / "again.yaml").resolved() == experiment.resolved()


class WideSettings(PPOSettings):
    extra_epochs: int = 1


class WidePPO(BatchedPPO):
    Settings = WideSettings


class CustomModel(ImpalaCNN):
    pass


class StackOptions(Options):
    frames: int = 4


@takes(StackOptions)
def declared_env(config):
    return BatchedProcgen(config)


def test_an_algorithm_declares_its_own_keys(experiment_from):
    register_trainable("WidePPO", WidePPO)
    assert experiment_from("run=WidePPO", "config.extra_epochs=6").config.extra_epochs == 6
    with pytest.raises(InputError, match="unknown key 'extra_epochs'"):
        experiment_from("config.extra_epochs=6")


def test_undeclared_model_and_env_options_are_passed_unchanged(experiment_from):
    ModelCatalog.register_custom_model("own_model", CustomModel)
    register_env("own_env", BatchedProcgen)
    config = experiment_from(
        "env=own_env",
        "config.env_config.Mine={Deep: [1, x]}",
        "config.model={custom_model: own_model, custom_model_config: {Width: 8e2}}",
    ).config
    assert config.env_config.own_options == {"Mine": {"Deep": [1, "x"]}}
    assert config.model.custom_model_config == {"Width": 800}


class NamedOptions(ImpalaCNN):
    def build(self, observation_space, num_actions, width=8):
        return super().build(observation_space, num_actions, channels=[width])


def test_detectable_typos_in_undeclared_options_are_reported(experiment_from):
    ModelCatalog.register_custom_model("named", NamedOptions)
    register_env("own_env", BatchedProcgen)
    with pytest.raises(InputError, match=r"no option 'widht'\. Did you mean 'width'"):
        experiment_from("config.model={custom_model: named, custom_model_config: {widht: 3}}")
    own = ("env=own_env", "config.env_config.num_level=200", "config.env_config.num_frames=2")
    with pytest.raises(InputError, match=r"no option 'num_level'\. Did you mean 'num_levels'"):
        experiment_from(*own)
    assert experiment_from(own[0], own[2]).notes == ()


def test_an_env_that_declares_options_has_them_checked_and_filled_in(experiment_from):
    register_env("declared_env", declared_env)
    assert experiment_from("env=declared_env").config.env_config.own_options == {"frames": 4}
    with pytest.raises(InputError, match="Did you mean 'frames'"):
        experiment_from("env=declared_env", "config.env_config.frame=2")


def test_experiment_is_selected_among_anchors_and_other_experiments(tmp_path):
    path = tmp_path / "f.yaml"
    path.write_text("shared: &s {lr: 1}\n.base: &b {run: X}\na: {<<: *b, config: *s}\n")
    _, name, document = read_experiment(path)
    assert (name, document.data) == ("a", {"run": "X", "config": {"lr": 1}})
    assert read_experiment(path, "renamed").name == "renamed"
    path.write_text("a: {run: X}\nb: {run: Y}\n")
    assert read_experiment(path, "b").document.data == {"run": "Y"}
    with pytest.raises(InputError, match=r"2 experiments found \(a, b\)"):
        read_experiment(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no experiment found"), ("run: PPO", "needs a name"), ("a/b: {run: X}", "no slash")],
)
def test_file_with_the_wrong_structure_is_rejected(tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"f\.yaml:1: .*{message}"):
        read_experiment(tmp_path / "f.yaml")
