import os
import re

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


def test_a_folder_for_runs_that_cannot_be_made_is_a_fault(cli, tiny):
    status, printed = cli("doctor", "--local-dir", tiny / "runs")
    state, text = line(printed, "disk for runs")
    assert (status, state) == (1, "fault") and "OUTPUTS_DIR" in text
