"""The manual's lists are whole, and its links lead somewhere."""

import importlib
import re

from algorithms.batched_ppg import PPGSettings
from algorithms.rllib_dqn import APEXSettings
from algorithms.rllib_impala import APPOSettings
from algorithms.rllib_ppo import StockPPOSettings
from evaluator.games.settings import GameSettings, PrivateGame
from evaluator.grader.settings import GraderSettings, read_settings
from evaluator.rules.rules import Rules, load_rules
from models.impala_cnn_torch import ImpalaOptions
from procgen_kit.cloud.settings import AwsSettings
from procgen_kit.experiment.experiment import RolloutSettings, Stop, TopLevelSettings, WandbSettings
from procgen_kit.sweeps.plan import SweepSettings


def test_every_key_is_described(root, experiment_from):
    page = "".join(
        (root / f"docs/{name}.md").read_text()
        for name in ("experiments", "toolbox", "rllib", "tensorflow", "sweeps", "cloud")
    )
    kinds = (
        TopLevelSettings,
        Stop,
        RolloutSettings,
        GameSettings,
        PPGSettings,
        StockPPOSettings,
        APPOSettings,
        SweepSettings,
        WandbSettings,
        AwsSettings,
        APEXSettings,
        ImpalaOptions,
    )
    keys = {key for kind in kinds for key in kind.key_names()}
    for name in ("quick", "impala-deep", "nature", "shaped", "augmented", "drac", "ppg"):
        config = experiment_from(path=root / f"experiments/{name}.yaml").config
        for entry in (
            *config.wrappers,
            *config.reward_transforms,
            *getattr(config, "augmentations", ()),
        ):
            keys |= {entry.name, *entry.options}
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", page)] == []


def test_every_rule_is_described_and_the_example_of_rules_loads(root, tmp_path):
    page = (root / "docs/evaluation.md").read_text()
    assert [key for key in Rules.key_names() if f"| `{key}` |" not in page] == []
    (tmp_path / "rules.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert load_rules(str(tmp_path / "rules.yaml")).train_time == 45 * 60


def test_every_key_of_a_grader_is_described_and_the_examples_load(root, tmp_path):
    page = (root / "docs/grader.md").read_text()
    keys = {*GraderSettings.key_names(), *PrivateGame.key_names()} - {*GameSettings.key_names()}
    assert [key for key in keys if f"`{key}`" not in page] == []
    written = (root / "evaluator/grader/grader.yaml").read_text()
    uncommented = re.sub(r"(?m)^# (?=private_games|  )", "", written)
    for text in (re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1], uncommented):
        (tmp_path / "grader.yaml").write_text(text)
        assert read_settings(tmp_path / "grader.yaml").private_games["night-run"].weight > 1


def test_the_public_names_exist_and_the_shipped_plugins_use_no_others(root):
    rows = re.findall(
        r"^\| `(\w+\.[\w.]+)` \| (.*) \|$", (root / "docs/reference.md").read_text(), re.M
    )
    public = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert all(hasattr(importlib.import_module(module), name) for module, name in public)

    sources = [
        path
        for folder in ("models", "envs", "algorithms")
        for path in root.glob(f"{folder}/**/*.py")
    ]
    sources = [path for path in sources if not path.name.startswith("rllib_")]
    pages = [root / f"docs/{name}.md" for name in ("models", "wrappers", "policies")]
    text = "\n".join(path.read_text() for path in [*sources, *pages])
    lines = re.findall(r"^from (procgen_kit\.\w+\.\w+) import (\([^)]+|.+)", text, re.M)
    names = [(module, names.partition("#")[0]) for module, names in lines]
    used = {(module, name) for module, some in names for name in re.findall(r"\w+", some)}
    assert used and used <= public


def test_links_lead_somewhere(root):
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page}: {name}#{anchor}"
