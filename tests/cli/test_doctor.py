import os
import re
import subprocess
import sys

import pytest

from evaluator.limits import sandbox


def finding(printed, topic):
    """Return the state and the text that `doctor` printed for `topic`."""
    return re.search(rf"^(\w+) +{topic} +(.*)", printed, re.MULTILINE).groups()


@pytest.fixture
def empty_path(tmp_path, monkeypatch):
    """Set PATH to an empty folder, so that no program is found."""
    sandbox.why_unavailable.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    yield tmp_path
    sandbox.why_unavailable.cache_clear()


def test_a_missing_optional_tool_is_a_note_with_a_fix(cli, empty_path):
    status, printed = cli("doctor")
    assert status == 0 and finding(printed, "engine")[0] == "ok", printed
    fixes = {"GPU": "nvidia-smi", "compiler": "install gcc", "isolation": "install bubblewrap"}
    for topic, fix in fixes.items():
        state, text = finding(printed, topic)
        assert state == "note" and fix in text
    assert list(empty_path.iterdir()) == []


@pytest.mark.parametrize(
    "error",
    [
        "setting up uid map: Permission denied",
        "loopback: Failed RTM_NEWADDR: Operation not permitted",
    ],
)
def test_ubuntu_s_refusal_of_namespaces_comes_with_its_fix(empty_path, error):
    (empty_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {error}' >&2; exit 1")
    (empty_path / "bwrap").chmod(0o755)
    reason = sandbox.why_unavailable()
    assert error in reason and "{ userns, }' | sudo tee /etc/apparmor.d/bwrap" in reason


def test_doctor_runs_a_kernel_and_names_the_build_that_has_one(cli, nvml, emulated_gpu):
    nvml({"name": "Tesla V100", "compute_cap": 7.0})
    assert finding(cli("doctor")[1], "GPU") == ("ok", "torch ran a kernel on Tesla V100")
    assert emulated_gpu.launches["add"]
    emulated_gpu.has_kernels = False
    state, text = finding(cli("doctor")[1], "GPU")
    assert state == "note" and "no kernel image" in text and "+cu126`" in text


def test_an_engine_that_does_not_load_is_an_error(cli, tmp_path, monkeypatch):
    (tmp_path / "procgen.py").write_text("raise OSError('wrong ELF class')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, printed = cli("doctor")
    state, text = finding(printed, "engine")
    assert (status, state) == (1, "error") and "wrong ELF class" in text
    assert "Traceback" not in printed


def test_a_failed_engine_download_reports_the_pip_error(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PROCGEN_KIT_ENGINE", str(tmp_path / "engine"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    status, printed = cli("doctor")
    state, text = finding(printed, "engine")
    assert (status, state) == (1, "error") and "procgen==0.10.7" in text
    assert "PROCGEN_KIT_ENGINE" in text and not (tmp_path / "engine").exists()


def test_an_unwritable_engine_folder_is_reported_with_a_fix(root, tiny, tmp_path):
    variables = os.environ | {"PROCGEN_KIT_ENGINE": str(tiny / "engine")}
    for arguments in [["doctor"], ["train", "-f", tiny, "--local-dir", tmp_path / "runs"]]:
        command = [sys.executable, "-m", "procgen_kit", *arguments]
        done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
        printed = done.stdout + done.stderr
        assert done.returncode == 1 and "a new folder in PROCGEN_KIT_ENGINE" in printed, printed
        assert "Traceback" not in printed


def test_an_unwritable_outputs_folder_is_an_error(cli, tiny):
    status, printed = cli("doctor", "--local-dir", tiny / "runs")
    state, text = finding(printed, "disk for runs")
    assert (status, state) == (1, "error") and "OUTPUTS_DIR" in text


def test_an_unsupported_platform_is_reported_with_a_fix(root, tmp_path):
    command = ["setarch", "i686", sys.executable, "-m", "procgen_kit", "doctor"]
    variables = os.environ | {"PROCGEN_KIT_ENGINE": str(tmp_path / "engine")}
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    state, text = finding(done.stdout, "engine")
    assert (done.returncode, state) == (1, "error")
    assert "no usable build for Linux on i686. Use x86-64 Linux" in text


def test_windows_users_are_told_to_use_wsl(root):
    code = "import sys; sys.platform = 'win32'; import procgen_kit.cli.main"
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 1 and "wsl --install" in done.stderr
    assert "Traceback" not in done.stderr
