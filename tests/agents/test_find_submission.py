"""Commands and the Python API find the submission by one rule."""

import pytest

from evaluator.documents.errors import InputError
from procgen_kit.agents.submission import find_submission


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Two submissions, and the current folder, which is in neither."""
    for name in ("first", "second"):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "aicrowd.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "first", tmp_path / "second", tmp_path


def test_the_search_tries_the_current_folder_before_other_paths(folders, monkeypatch):
    first, second, _ = folders
    with pytest.raises(InputError, match="procgen-kit init DIR"):
        find_submission(None)
    assert find_submission(None, second / "inner", first) == second
    monkeypatch.chdir(first / "inner")
    assert find_submission(None, second) == first


def test_an_argument_overrides_run_sh_which_overrides_the_current_folder(folders, monkeypatch):
    first, second, _ = folders
    monkeypatch.chdir(first)
    monkeypatch.setenv("PROCGEN_KIT_SUBMISSION", str(second))
    assert find_submission(None) == second
    assert find_submission(".") == first


def test_a_named_folder_needs_a_manifest_unless_the_caller_waives_it(folders):
    *_, plain = folders
    with pytest.raises(InputError, match="Name a submission's folder"):
        find_submission(plain)
    assert find_submission(plain, needs_manifest=False) == plain
