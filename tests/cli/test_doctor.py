import os
import re
import subprocess
import sys

import pytest

from evaluator.limits import sandbox


def line(printed, topic):
    return re.search(rf"^(\w+) +{topic} +(.*)", printed, re.MULTILINE).groups()


@pytest.fixture
def bare_path(tmp_path, monkeypatch):
    """A PATH with no programs on it but those that a test puts there."""
    sandbox.why_unavailable.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    yield tmp_path
    sandbox.why_unavailable.cache_clear()


def test_what_training_can_do_without_is_a_note_with_its_fix(cli, bare_path):
    status, printed = cli("doctor")
    assert status == 0 and line(printed, "engine")[0] == "ok", printed
    fixes = {"GPU": "nvidia-smi", "compiler": "install gcc", "isolation": "install bubblewrap"}
    for topic, fix in fixes.items():
        state, text = line(printed, topic)
        assert state == "note" and fix in text
    assert list(bare_path.iterdir()) == []


def test_an_engine_that_does_not_load_is_a_fault(cli, tmp_path, monkeypatch):
    (tmp_path / "procgen.py").write_text("raise OSError('wrong ELF class')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, printed = cli("doctor")
    state, text = line(printed, "engine")
    assert (status, state) == (1, "fault") and "wrong ELF class" in text
    assert "Traceback" not in printed


def test_an_engine_that_cannot_be_fetched_is_told_with_pip_s_cause(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PROCGEN_KIT_ENGINE", str(tmp_path / "engine"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    status, printed = cli("doctor")
    state, text = line(printed, "engine")
    assert (status, state) == (1, "fault") and "procgen==0.10.7" in text
    assert "PROCGEN_KIT_ENGINE" in text and not (tmp_path / "engine").exists()


def test_a_folder_for_the_engine_that_cannot_be_made_is_told_the_fix(root, tiny, tmp_path):
    variables = os.environ | {"PROCGEN_KIT_ENGINE": str(tiny / "engine")}
    for words in [["doctor"], ["train", "-f", tiny, "--local-dir", tmp_path / "runs"]]:
        command = [sys.executable, "-m", "procgen_kit", *words]
        done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
        printed = done.stdout + done.stderr
        assert done.returncode == 1 and "a new folder in PROCGEN_KIT_ENGINE" in printed, printed
        assert "Traceback" not in printed


def test_a_folder_for_runs_that_cannot_be_made_is_a_fault(cli, tiny):
    status, printed = cli("doctor", "--local-dir", tiny / "runs")
    state, text = line(printed, "disk for runs")
    assert (status, state) == (1, "fault") and "OUTPUTS_DIR" in text


def test_a_platform_with_no_build_of_the_engine_is_told_what_to_do(root, tmp_path):
    command = ["setarch", "i686", sys.executable, "-m", "procgen_kit", "doctor"]
    variables = os.environ | {"PROCGEN_KIT_ENGINE": str(tmp_path / "engine")}
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    state, text = line(done.stdout, "engine")
    assert (done.returncode, state) == (1, "fault")
    assert "no usable build for Linux on i686. Use x86-64 Linux" in text


def test_windows_is_sent_to_wsl(root):
    code = "import sys; sys.platform = 'win32'; import procgen_kit.cli.main"
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 1 and "wsl --install" in done.stderr
    assert "Traceback" not in done.stderr
