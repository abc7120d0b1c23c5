import json
import math
import zipfile

import numpy as np
import pytest
import torch

from evaluator.documents.errors import Failure, InputError
from procgen_kit.runs.checkpoints import Checkpoint, write_checkpoint
from procgen_kit.runs.folder import RunFolder, find_checkpoint
from procgen_kit.runs.metrics import MetricsLog, read_metrics
from procgen_kit.runs.monitor import Progress

EXPERIMENT = {"config": {"framework": "torch", "metrics_num_episodes_for_smoothing": 100}}
STATE = {"policy": {}, "wrappers": {}, "callbacks": {}, "tally": {"steps": 7, "seconds": 1}}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "step.npz"
    write_checkpoint(path, "name", EXPERIMENT, 7, STATE | {"weights": np.arange(4096.0)})
    return path


def test_a_checkpoint_gives_back_each_kind_of_value(path):
    plain = {0: (1, [2.5, None]), "a": {"dict": True, "b/c": -math.inf}, (1, 2): "é", "n": 2**80}
    arrays = {1: np.arange(3, dtype=np.uint8), "1": torch.ones(2), 2: torch.ones(1).bfloat16()}
    write_checkpoint(path, "name", EXPERIMENT, 7, STATE | {"plain": plain, "arrays": arrays})
    checkpoint = Checkpoint.open(path)
    assert (checkpoint.name, checkpoint.experiment, checkpoint.steps) == ("name", EXPERIMENT, 7)
    assert checkpoint.state()["plain"] == plain
    assert repr(checkpoint.state()["arrays"]) == repr(arrays)


def test_what_would_need_pickle_is_refused_by_name_and_the_old_file_kept(path):
    with pytest.raises(Failure, match="state/policy/seen is a set"):
        write_checkpoint(path, "name", {}, 8, {"policy": {"seen": {1}}})
    assert Checkpoint.open(path).steps == 7


def rewrite(path, change_index=lambda index: index, array=None):
    with zipfile.ZipFile(path) as archive:
        index = json.loads(archive.read("index.json"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("index.json", json.dumps(change_index(index)))
        with archive.open("state/weights.npy", "w") as member:
            np.save(member, array)


def test_loading_runs_no_pickled_code(path, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    rewrite(path, array=np.array([Payload()]))
    with pytest.raises(InputError, match="damaged"):
        Checkpoint.open(path).state()
    assert not (tmp_path / "ran").exists()


def test_a_newer_checkpoint_asks_for_an_upgrade(path):
    rewrite(path, lambda index: index | {"version": 99})
    with pytest.raises(InputError, match=r"version 99.*Upgrade"):
        Checkpoint.open(path)


@pytest.mark.parametrize("damage", [lambda b: b[:-100], lambda b: b[:9000] + b"\1" + b[9001:]])
def test_a_cut_or_altered_checkpoint_is_refused(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        Checkpoint.open(path)


def test_rows_that_no_checkpoint_kept_are_set_aside_not_lost(tmp_path):
    log = MetricsLog(tmp_path, 0)
    for steps in (10, 20):
        log.append({"timesteps_total": steps, "learner": {"kl": math.nan}})
    log.close()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"torn')
    assert len(read_metrics(tmp_path)) == 2

    MetricsLog(tmp_path, 10).close()
    assert read_metrics(tmp_path) == [
        {"version": 2, "timesteps_total": 10, "learner": {"kl": None}}
    ]
    undone = (tmp_path / "metrics.undone.jsonl").read_text().splitlines()
    assert (json.loads(undone[0])["timesteps_total"], undone[1]) == (20, '{"torn')


def test_runs_made_at_once_get_folders_of_their_own_and_the_latest_checkpoint_is_found(tmp_path):
    runs = [RunFolder.create(tmp_path, "maze") for _ in range(3)]
    for i, (run, all_steps) in enumerate(zip(runs, [[5], [999_999_999, 10**9], []], strict=True)):
        run.write_record({"started": i})
        for steps in all_steps:
            write_checkpoint(run.checkpoint_path(steps), "name", {}, steps, {})
    assert find_checkpoint(tmp_path) == runs[1].checkpoint_path(10**9)
    assert find_checkpoint(runs[0].path) == runs[0].checkpoint_path(5)
    with pytest.raises(InputError, match="no checkpoint here"):
        find_checkpoint(runs[2].path)


def test_a_run_is_held_by_one_command_at_a_time(tmp_path):
    run = RunFolder(tmp_path)
    with run.locked(), pytest.raises(InputError, match="still training"), run.locked():
        pass


def test_one_seed_gives_each_game_its_own_initial_weights(build):
    games = ("maze", "maze", "miner")
    models = [build(f"config.env_config.env_name={game}").policy.model for game in games]
    maze, again, miner = (
        max(model.parameters(), key=lambda each: each.numel()) for model in models
    )
    assert maze.equal(again) and not maze.equal(miner)


@pytest.mark.parametrize(("reason", "diverged"), [("NaN or infinity in kl", True), ("bug", False)])
def test_version_1_of_the_progress_says_by_its_reason_whether_it_diverged(
    tmp_path, reason, diverged
):
    stored = {"format": "procgen-kit progress", "version": 1, "phase": "failed", "reason": reason}
    (tmp_path / "progress.json").write_text(json.dumps(stored))
    assert Progress.read(RunFolder(tmp_path)).diverged == diverged
