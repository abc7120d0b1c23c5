"""`extends`, and an experiment that only steps may drive."""

import pytest

from evaluator.documents.errors import InputError
from evaluator.rules.rules import load_rules
from procgen_kit.experiment.file import read_experiment
from procgen_kit.experiment.judged import without_time_limits

BASE = """\
base:
  run: BatchedPPO
  stop: {timesteps_total: 1000, time_total_s: 100, episode_reward_mean: 9}
  config:
    env_config: {env_name: maze}
    wrappers: [a, b]
    level_sampler: {plr: {temperature: 1}}
    model: {custom_model_config: {channels: [4], blocks: 1}}
    lr_schedule: [[0, 1], [50, 0]]
    schedule_by: seconds
    gamma: 0.9
"""


@pytest.fixture
def extending(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)

    def read(text, extends="base.yaml"):
        (path := tmp_path / "idea.yaml").write_text(f"idea:\n  extends: {extends}\n  {text}\n")
        return read_experiment(path)

    return read


@pytest.mark.parametrize(
    ("own", "key", "expected"),
    [
        ("{Gamma: 0.5}", "gamma", 0.5),
        ("{gamma: null}", "gamma", None),
        ("", "gamma", 0.9),
        ("{wrappers: [c]}", "wrappers", ["c"]),
        ("{lr: 0.1}", "lr_schedule", None),
        ("{env_config: {num_levels: 5}}", "env_config", {"env_name": "maze", "num_levels": 5}),
        ("{level_sampler: {mine: {}}}", "level_sampler", {"mine": {}}),
        ("{gamma: {grid_search: [1]}}", "gamma", {"grid_search": [1]}),
        (
            "{model: {custom_model_config: {blocks: 2}}}",
            "model.custom_model_config",
            {"channels": [4], "blocks": 2},
        ),
        (
            "{model: {custom_model: mine, custom_model_config: {width: 2}}}",
            "model.custom_model_config",
            {"width": 2},
        ),
        ("{model: {custom_model: copy}}", "model.custom_model_config.blocks", 1),
    ],
)
def test_mappings_are_merged_and_other_values_replaced(extending, own, key, expected):
    _, name, document = extending(f"config: {own}")
    assert name == "idea" and document.section("extends").data is None
    assert document.section("config", *key.split(".")).data == expected


def test_a_chain_is_followed_and_each_key_keeps_its_own_file_and_line(extending, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/middle.yaml").write_text("m:\n  extends: ../base\n  config:\n    gamma: 0.5\n")
    document = extending("run: PQN", "sub/middle.yaml").document
    assert (document.data["run"], document.data["config"]["gamma"]) == ("PQN", 0.5)
    places = [document.where(*keys) for keys in (["run"], ["config", "gamma"], ["stop"])]
    assert [each.rpartition("/")[2] for each in places] == [
        "idea.yaml:3",
        "middle.yaml:4",
        "base.yaml:3",
    ]


@pytest.mark.parametrize(
    ("extends", "message"),
    [
        ("experiments/base.yaml", "idea.yaml:2: no file .* Did you mean 'base.yaml'"),
        ("idea.yaml", "idea.yaml:2: .* ends up extending itself"),
        ("[a, b]", "idea.yaml:2: no file"),
    ],
)
def test_a_bad_base_is_refused(extending, extends, message):
    with pytest.raises(InputError, match=message):
        extending("", extends)


def test_without_time_limits_a_schedule_in_seconds_follows_the_steps(extending):
    rules = load_rules("full", {"steps": (600, "")})
    data = without_time_limits(extending("").document, rules).data
    assert data["stop"] == {"timesteps_total": 600}
    assert data["config"]["schedule_by"] == "steps"
    assert data["config"]["lr_schedule"] == [[0, 1], [300, 0]]


def test_an_inherited_value_applies_again_when_its_schedule_is_unset(experiment_from, root):
    path = root / "experiments/attention.yaml"
    assert experiment_from(path=path).notes == ()
    assert experiment_from("config.gamma_schedule=null", path=path).config.gamma == 0.99


def test_a_schedule_drops_an_inherited_search_over_its_key(extending, tmp_path):
    search = "search: {extends: base.yaml, config: {gamma: {grid_search: [0.9, 0.99]}}}"
    (tmp_path / "search.yaml").write_text(search)
    document = extending("config: {gamma_schedule: [[0, 0.9]]}", extends="search.yaml").document
    assert document.section("config", "gamma").data is None
    assert document.section("config", "gamma_schedule").data == [[0, 0.9]]
