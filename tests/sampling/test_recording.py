"""What `rollout` records: levels, videos and datasets."""

import json
import re
from contextlib import closing

import imageio_ffmpeg
import numpy as np
import pytest

from evaluator.games.engine import LocalSource, SingleEpisode
from evaluator.games.settings import GameSettings
from evaluator.judging.snapshot import select_files
from procgen_kit.runs.rollouts import Rollout
from procgen_kit.sampling import episodes
from procgen_kit.sampling.recording import VideoRecorder

LEAPER = GameSettings(env_name="leaper")


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return [np.frombuffer(each, np.uint8).reshape(height, width, 3) for each in reader]


@pytest.mark.parametrize("first_episodes", [True, False])
def test_a_one_step_episode_is_recorded_as_a_video(tmp_path, first_episodes):
    with closing(LocalSource(np.random.SeedSequence(0), 1000, 0)) as source:
        source.on_step = VideoRecorder(tmp_path, 128, first_episodes)
        games = source.open(GameSettings(env_name="maze"), 128)
        ended = games.step(np.resize([1, 3, 5, 7], 128)).ends.sum()
    videos = [frames_of(path) for path in tmp_path.iterdir()]
    assert ended and [np.shape(each) for each in videos] == [(1, 512, 512, 3)] * ended


def test_a_dataset_holds_the_counted_episodes_and_they_replay(train, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(episodes, "ROLLOUT_ENVS", 2)  # So that an env plays several episodes.
    run = train("config.env_config.env_name=leaper", "config.wrappers=[action_repeat]").spec.run
    flags = "--episodes=5", "--seed=0", f"--dataset={tmp_path / 'data'}"
    status, printed = cli("rollout", run.path, *flags, "--by-level", f"--out={tmp_path / 'r.json'}")
    result = Rollout.read(tmp_path / "r.json")
    assert status == 0 and all(str(level) in printed for level in result.level_seeds)

    index = json.loads((tmp_path / "data/leaper/dataset.json").read_text())
    listed = [(each["level_seed"], each["return"], each["steps"]) for each in index["episodes"]]
    assert listed == list(zip(result.level_seeds, result.returns, result.lengths, strict=True))
    assert index["version"] == 1 and len(list(tmp_path.glob("data/leaper/*.npz"))) == 5
    assert [str(name) for name in select_files(tmp_path, 30).names if "data" in name.parts] == []
    for entry in index["episodes"]:
        stored = dict(np.load(tmp_path / "data/leaper" / entry["file"]))
        twin = SingleEpisode(GameSettings(**index["game"]), entry["level_seed"])
        for frame, action, reward in zip(*stored.values(), strict=True):
            assert (frame == twin.frame).all() and twin.step(action)[0] == reward
        assert twin.steps == entry["steps"]
    assert "holds other files" in cli("rollout", run.path, *flags)[1]


def test_one_level_is_filmed_as_the_engine_draws_it_with_saliency_beside_it(train, cli, tmp_path):
    run = train("config.env_config.env_name=leaper", "stop.timesteps_total=64").spec.run.path
    assert cli("rollout", run, "--saliency") == (
        2,
        "--saliency is drawn in videos. Add --video-dir DIR.\n",
    )
    flags = "--level=7", "--episodes=1", "--seed=0", "--saliency", f"--video-dir={tmp_path / 'v'}"
    status, printed = cli("rollout", run, *flags)
    assert status == 0 and re.search(r"leaper \(easy, level 7\), 1 episode", printed), printed
    (result,) = map(Rollout.read, run.glob("rollouts/*"))
    frames = frames_of(tmp_path / "v/leaper-001.mp4")
    assert result.level_seeds == (7,) and np.shape(frames) == (*result.lengths, 512, 1024, 3)
    twin, left = SingleEpisode(LEAPER, 7, can_render=True), frames[0][:, :512].astype(int)
    enlarged = twin.frame.repeat(8, 0).repeat(8, 1)
    assert np.abs(left - twin.render()).mean() < np.abs(left - enlarged).mean() / 2
