"""The manual documents every key and public name correctly, and has no broken links."""

import importlib
import inspect
import re
import runpy
from pathlib import Path
from typing import Any

import pytest

from algorithms.batched_ppg import PPGSettings
from algorithms.pqn import PQNSettings
from algorithms.prioritized_ppo import PrioritizedSettings
from algorithms.rllib_dqn import APEXSettings
from algorithms.rllib_impala import APPOSettings
from algorithms.rllib_ppo import StockPPOSettings
from evaluator.documents.settings import Settings
from evaluator.games.settings import GameSettings, PrivateGame
from evaluator.grader.settings import GraderSettings, read_settings
from evaluator.rules.rules import Rules, load_rules
from models.impala_cnn_torch import ImpalaOptions
from procgen_kit.cloud.settings import AwsSettings
from procgen_kit.experiment.experiment import RolloutSettings, Stop, TopLevelSettings, WandbSettings
from procgen_kit.results.run_reader import RunReader
from procgen_kit.sweeps.plan import SweepSettings


def reference_entries():
    """Return (module, dotted name, signature or "") for each table row of docs/reference.md."""
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    entries = []
    for module, section in re.findall(r"^## `([\w.]+)`$(.*?)(?=^## |\Z)", page, re.M | re.S):
        for name, signature in re.findall(r"^\| `([\w.]+)(\(.*?\))?` \| \S", section, re.M):
            entries.append((module, name, signature))
    assert len(entries) == len(re.findall(r"^\| `", page, re.M)), "a row is malformed"
    return entries


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, repr(each.default)) for each in found if each.name != "self"]


def has_instance_attribute(cls, name):
    """Whether `cls` or one of its bases annotates `name` or assigns to `self.name`."""
    return any(
        name in inspect.get_annotations(base)
        or re.search(rf"self\.{name}(: .+)? = ", inspect.getsource(base))
        for base in cls.__mro__[:-1]
    )


def needs_signature(value):
    """Exceptions are only caught, and the keys of a settings class are checked separately."""
    if inspect.isclass(value) and value is not Any:
        return not issubclass(value, Exception | Settings)
    return inspect.isroutine(value) and callable(value)


def test_every_key_is_described(root, experiment_from):
    page = "".join(
        (root / f"docs/{name}.md").read_text()
        for name in ("experiments", "toolbox", "rllib", "tensorflow", "sweeps", "cloud")
    )
    schemas = (
        TopLevelSettings,
        Stop,
        RolloutSettings,
        GameSettings,
        PPGSettings,
        PQNSettings,
        PrioritizedSettings,
        StockPPOSettings,
        APPOSettings,
        SweepSettings,
        WandbSettings,
        AwsSettings,
        APEXSettings,
        ImpalaOptions,
    )
    keys = {key for schema in schemas for key in schema.key_names()}
    for name in (
        "cpu",
        "regularised",
        "impala-deep",
        "nature",
        "shaped",
        "augmented",
        "drac",
        "ppg",
    ):
        config = experiment_from(path=root / f"experiments/{name}.yaml").config
        for entry in (
            *config.wrappers,
            *config.reward_transforms,
            *getattr(config, "augmentations", ()),
        ):
            keys |= {entry.name, *entry.options}
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", page)] == []


def test_every_rule_is_described_and_the_example_rules_load(root, tmp_path):
    page = (root / "docs/evaluation.md").read_text()
    assert [key for key in Rules.key_names() if f"| `{key}` |" not in page] == []
    (tmp_path / "rules.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert load_rules(str(tmp_path / "rules.yaml")).train_time == 45 * 60


def test_every_grader_key_is_described_and_the_examples_load(root, tmp_path):
    page = (root / "docs/grader.md").read_text()
    keys = {*GraderSettings.key_names(), *PrivateGame.key_names()} - {*GameSettings.key_names()}
    assert [key for key in keys if f"`{key}`" not in page] == []
    written = (root / "evaluator/grader/grader.yaml").read_text()
    uncommented = re.sub(r"(?m)^# (?=private_games|  )", "", written)
    for text in (re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1], uncommented):
        (tmp_path / "grader.yaml").write_text(text)
        assert read_settings(tmp_path / "grader.yaml").private_games["night-run"].weight > 1


@pytest.mark.parametrize(("module", "name", "signature"), reference_entries())
def test_reference_matches_the_code(module, name, signature):
    owner = importlib.import_module(module)
    class_name, _, name = name.rpartition(".")
    if class_name:
        owner = getattr(owner, class_name)
    if signature:
        documented = eval(f"lambda {signature[1:-1]}: None")
        assert parameters(documented) == parameters(getattr(owner, name))
    elif hasattr(owner, name):
        assert not needs_signature(getattr(owner, name))
    else:
        assert class_name and has_instance_attribute(owner, name)


def test_shipped_plugins_import_only_public_names(root):
    public = {(module, name) for module, name, _ in reference_entries()}

    sources = [
        path
        for folder in ("models", "envs", "algorithms")
        for path in root.glob(f"{folder}/**/*.py")
    ]
    sources = [path for path in sources if not path.name.startswith("rllib_")]
    pages = [
        root / f"docs/{name}.md" for name in ("models", "wrappers", "policies", "parts", "levels")
    ]
    text = "\n".join(path.read_text() for path in [*sources, *pages])
    lines = re.findall(r"^from (procgen_kit\.\w+\.\w+) import (\([^)]+|.+)", text, re.M)
    names = [(module, names.partition("#")[0]) for module, names in lines]
    used = {(module, name) for module, imported in names for name in re.findall(r"\w+", imported)}
    assert used and used <= public


def test_no_link_is_broken(root):
    for page in [root / "README.md", root / "CHANGELOG.md", *root.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page}: {name}#{anchor}"


def test_the_tables_of_results_are_those_of_the_stored_evaluations(root):
    headline, *others = runpy.run_path(root / "benchmarks/results_tables.py")["tables"]()
    assert headline in (root / "README.md").read_text()
    assert [each for each in others if each not in (root / "docs/results.md").read_text()] == []


def test_a_report_of_the_stored_evaluations_leaves_out_no_run(root):
    records = root.glob("benchmarks/results/cpu-*/**/run.json")
    runs = [run for record in records for run in RunReader(record.parent).runs()]
    assert runs and [run.path for run in runs if run.unfinished] == []


def test_the_readme_lists_every_page(root):
    manual = (root / "README.md").read_text().partition("## Manual")[2]
    assert [page for page in root.glob("docs/*.md") if f"(docs/{page.name})" not in manual] == []


def test_the_architecture_page_names_only_files_that_exist(root):
    text = (root / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert len(paths) > 5
    assert [
        p for p in paths if not ((root / p).exists() or (root / "procgen_kit" / p).exists())
    ] == []
