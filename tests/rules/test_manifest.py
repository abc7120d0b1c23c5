import json

import pytest

from evaluator.documents.errors import InputError
from evaluator.rules.manifest import read_manifest
from evaluator.rules.rules import load_rules
from procgen_kit.evaluation.candidate import Candidate
from procgen_kit.experiment.file import experiment_path


def manifest_with(folder, experiment):
    (folder / "aicrowd.json").write_text(json.dumps({"experiment": experiment}))
    return read_manifest(folder)


def test_one_path_serves_both_tracks(tmp_path):
    manifest = manifest_with(tmp_path, "a.yaml")
    assert manifest.tracks_by_experiment() == {"a.yaml": ["sample-efficiency", "generalization"]}


def test_each_track_is_evaluated_with_its_own_experiment(submission, monkeypatch):
    monkeypatch.delenv("EXPERIMENT", raising=False)
    submission.write("experiments/other.yaml", "other: {extends: tiny.yaml, config: {lr: 0.01}}")
    tiny, other = "experiments/tiny.yaml", "experiments/other.yaml"
    manifest_with(submission.path, {"Generalization": other, "sample-efficiency": tiny})
    for track, expected in (("sample-efficiency", tiny), ("generalization", other)):
        rules = load_rules("smoke", {"track": (track, "flag")})
        assert Candidate.read(submission.path, rules, None).plan.experiment == expected
    assert experiment_path(None, submission.path).name == "tiny.yaml"


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        ({}, "one file for each of sample-efficiency and generalization"),
        ({"generalization": "a.yaml"}, "one file for each of"),
        ({"generalization": "a", "Generalization": "b", "sample-efficiency": "c"}, "one file for"),
        ({"generalisation": "a", "sample-efficiency": "b"}, "Did you mean 'generalization'"),
        (
            {"generalization": None, "sample-efficiency": "b"},
            "for generalization should be a file's path",
        ),
        (["a.yaml", "b.yaml"], "should be a file's path"),
        (["a.yaml", "b.yaml"], 'To name two files, write "experiment": {"sample-efficiency"'),
        ("a\nb", "should be a file's path"),
    ],
)
def test_a_bad_experiment_key_is_refused(tmp_path, experiment, message):
    with pytest.raises(InputError, match=f"aicrowd.json.*{message}"):
        manifest_with(tmp_path, experiment)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("Experiments", "Did you mean 'experiment'"),
        ("resumeable", "Did you mean 'resumable'"),
        ("generalisation", 'Write "experiment": {"sample-efficiency": "FILE", "generalization"'),
    ],
)
def test_a_key_that_looks_like_a_mistake_is_refused(tmp_path, key, advice):
    valid = {"Resumable": True, "authors": [], "description": "", "grader_id": ""}
    (tmp_path / "aicrowd.json").write_text(json.dumps(valid))
    assert read_manifest(tmp_path).resumable
    (tmp_path / "aicrowd.json").write_text(json.dumps(valid | {key: "a.yaml"}))
    with pytest.raises(InputError, match=f"aicrowd.json.*no key '{key}'. {advice}"):
        read_manifest(tmp_path)


@pytest.mark.parametrize("command", ["validate", "fit"])
def test_the_generalization_experiment_is_checked(cli, tmp_path, tiny, monkeypatch, command):
    monkeypatch.delenv("EXPERIMENT", raising=False)
    manifest_with(tmp_path, {"sample-efficiency": str(tiny), "generalization": "absent.yaml"})
    (rules := tmp_path / "rules.yaml").write_text("extends: full\ntrack: generalization")
    flags = ["--preset", rules] if command == "fit" else []
    status, printed = cli(command, *flags, submission=tmp_path)
    assert status == 2 and "absent.yaml', and there is no such file" in printed
