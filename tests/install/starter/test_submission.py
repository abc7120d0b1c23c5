"""Quick checks of this submission. Run them with `./run.sh --test`, and add your own."""

import importlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from evaluator.rules.manifest import read_manifest

ROOT = Path(__file__).parents[1]
EXPERIMENTS = [*read_manifest(ROOT).tracks_by_experiment()]  # Add others here.
STEPS = 512  # Enough for one short update. It must be at least the number of envs.


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_experiment_trains_and_rolls_out(experiment, tmp_path, monkeypatch):
    """Run what `./run.sh --train --rollout` runs, and keep the results out of outputs/."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
    train = ["-f", experiment, "--set", f"stop.timesteps_total={STEPS}", "--local-dir", tmp_path]
    rollout = ["--rollout", "--episodes", "2", "--out", tmp_path / "rollout.json"]
    subprocess.run([sys.executable, "train.py", *train, *rollout], cwd=ROOT, check=True)

    # docs/formats.md describes both files.
    (metrics,) = tmp_path.glob("*/*/metrics.jsonl")
    last_batch = json.loads(metrics.read_text().splitlines()[-1])
    assert last_batch["timesteps_total"] > 0
    assert len(json.loads((tmp_path / "rollout.json").read_text())["returns"]) == 2


def test_every_plugin_file_imports(monkeypatch):
    """Training imports only the plugins that it uses, so an error in another can go unnoticed."""
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")  # RLlib is written for Keras 2.
    for folder in ("models", "envs", "algorithms"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT).with_suffix("").parts
            if any(part.startswith(".") for part in parts):  # Such as an editor's backup file.
                continue
            try:
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
            except Exception as error:
                if not needs_missing_tensorflow(path, error):
                    raise


def needs_missing_tensorflow(path, error):
    """Return whether the import of `path` failed because TensorFlow is not installed."""
    if importlib.util.find_spec("tensorflow"):
        return False
    missing_module = getattr(error, "name", None)
    return missing_module in ("tensorflow", "tf_keras") or "try_import_tf" in path.read_text()
