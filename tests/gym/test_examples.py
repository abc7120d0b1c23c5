"""Other libraries' training code runs on the Gymnasium envs, with no adapter."""

import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def run_example(root, name, *flags, path=""):
    command = [sys.executable, root / "examples/gymnasium" / name, *flags]
    variables = os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{path}"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "Warn" not in done.stderr, done.stderr
    return done.stdout


def test_a_single_file_loop_trains_on_the_vector_env(root):
    printed = run_example(root, "single_file_ppo.py", "--steps=2048")
    assert re.search(r"2,048 steps: mean return \d", printed), printed


def test_stable_baselines3_trains_on_the_single_env(root, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={tmp_path}"]
    subprocess.run([*install, "-r", root / "examples/sb3/requirements.txt"], check=True)
    printed = run_example(root, "sb3_ppo.py", "--steps=2048", "--episodes=4", path=tmp_path)
    assert "approx_kl" in printed and re.search(r"on unseen levels: \d", printed), printed
