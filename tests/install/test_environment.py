"""Set-up's refusals and repairs. `.ci/run` does the real install, from nothing."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from procgen_kit.install.environment import supported_pythons


def test_with_no_suitable_python_it_says_which_to_install(submission, tmp_path):
    status, printed = submission.run(
        "--train", PROCGEN_KIT_VENV=str(tmp_path / "venv"), PROCGEN_KIT_PYTHON="false"
    )
    assert status == 1 and "needs Python 3.11 to 3.14" in printed
    assert not (tmp_path / "venv").exists()


def test_the_docs_and_the_package_agree_with_the_list_of_python_versions(root):
    newest, *_, oldest = supported_pythons()
    for page in ("README.md", "docs/setup.md"):
        assert set(re.findall(r"3\.\d+ to 3\.\d+", (root / page).read_text())) == {
            f"{oldest} to {newest}"
        }
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={oldest}"


def test_a_missing_system_library_is_named_before_any_download(submission, tmp_path):
    (tmp_path / "libglib-2.0.so.0").write_text("not a library")
    status, printed = submission.run(
        "--setup",
        PROCGEN_KIT_VENV=str(tmp_path / "venv"),
        PROCGEN_KIT_PYTHON=sys.executable,
        LD_LIBRARY_PATH=str(tmp_path),
    )
    assert status == 1 and "apt-get install libglib2.0-0" in printed
    assert not (tmp_path / "venv").exists()


def test_a_folder_of_other_files_is_not_made_into_an_environment(submission):
    status, printed = submission.run(
        "--setup", PROCGEN_KIT_VENV="models", PROCGEN_KIT_PYTHON=sys.executable
    )
    assert status == 2 and "holds other files" in printed
    assert not (submission.path / "models" / "pyvenv.cfg").exists()


def test_an_unknown_extra_is_refused(submission):
    assert submission.run("--setup", "tensorflw") == (
        2,
        "no extra named 'tensorflw'. Did you mean 'tensorflow'?\n",
    )


def test_an_environment_that_is_up_to_date_is_left_alone(submission):
    assert submission.run("--setup") == (0, f"Ready: {submission.env['PROCGEN_KIT_VENV']}\n")


@pytest.mark.slow
def test_a_failed_install_says_why_and_is_tried_again(submission, tmp_path):
    variables = {"PROCGEN_KIT_VENV": str(tmp_path / "venv"), "PROCGEN_KIT_PYTHON": sys.executable}
    submission.write("requirements.txt", "not a requirement!\n")
    for _ in range(2):
        status, printed = submission.run("--setup", PIP_NO_INDEX="1", **variables)
        assert status == 1 and "not a requirement!" in printed and "pip failed" in printed


def test_every_dependency_is_pinned_and_installed_at_its_pin(root):
    lines = (root / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    assert {re.match(r"[\w-]+", each)[0].lower() for g in groups for each in g} <= set(pins)
    listed = subprocess.check_output([sys.executable, "-m", "pip", "list", "--format=json"])
    installed = {each["name"].lower(): each["version"].split("+")[0] for each in json.loads(listed)}
    names = ("ray", "torch", "numpy", "gymnasium", "pydantic")
    assert [installed[name] for name in names] == [pins[name] for name in names]
