"""What the grader does to the files in its folder: their permissions, and making room."""

import os
import shutil
import stat
from types import SimpleNamespace

import pytest

from evaluator.grader.disk_space import make_room
from evaluator.limits import files
from evaluator.limits.host import HostShortage

MB = 10**6


@pytest.mark.parametrize("name", ["engine", "team-pages"])
def test_the_target_of_an_organiser_s_link_keeps_its_permissions(grader, tmp_path, name):
    target, own = tmp_path / "shared", grader.path / "notes"
    for folder in (target, own):
        folder.mkdir()
        folder.chmod(0o755)
    (grader.path / name).symlink_to(target)
    (grader.path / "broken").symlink_to(tmp_path / "nowhere")
    assert grader.run("list")[0] == 0
    assert [stat.S_IMODE(each.stat().st_mode) for each in (target, own)] == [0o755, 0o700]


@pytest.fixture
def environments(grader, monkeypatch):
    """Three teams' environments of 10 MB, oldest first, which leave only the 1 GB margin free."""
    paths = [grader.path / f"cache/{team}/environments/a" for team in ("ants", "bees", "cats")]
    for age, path in enumerate(paths):
        path.mkdir(parents=True)
        (path / "packages").write_bytes(bytes(10 * MB))
        os.utime(path, (age, age))

    def disk_usage(_):
        return SimpleNamespace(free=(1000 + 10 * sum(not path.exists() for path in paths)) * MB)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    return paths


def make_room_for(grader, megabytes, in_use=()):
    rules = grader.folder.settings().rules.model_copy(update={"max_disk_gb": megabytes / 1000})
    make_room(grader.folder, rules, in_use)


def test_the_oldest_idle_environments_are_deleted_until_a_run_fits(grader, environments):
    make_room_for(grader, 5, in_use=[grader.path / "cache/ants"])
    assert [path.exists() for path in environments] == [True, False, True]


@pytest.mark.parametrize(("megabytes", "busy"), [(35, []), (25, ["cache/ants"])])
def test_no_environment_is_deleted_if_a_run_would_still_not_fit(
    grader, environments, megabytes, busy
):
    with pytest.raises(HostShortage, match="Free some space"):
        make_room_for(grader, megabytes, in_use=[grader.path / name for name in busy])
    assert all(path.exists() for path in environments)


def test_no_environment_is_deleted_if_another_disk_is_the_short_one(
    grader, environments, small_disk
):
    grader.folder.evaluations.symlink_to(small_disk("1m"))
    with pytest.raises(HostShortage):
        make_room_for(grader, 5)
    assert all(path.exists() for path in environments)


def test_an_environment_too_large_to_measure_is_deleted(grader, environments, monkeypatch):
    monkeypatch.setattr(
        "evaluator.grader.disk_space.measure_files",
        lambda _: files.FileUsage(size=1, files=files.MAX_FILES + 1),
    )
    make_room_for(grader, 5)
    assert [path.exists() for path in environments] == [False, True, True]
