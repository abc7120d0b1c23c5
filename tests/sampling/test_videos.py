from contextlib import closing

import imageio_ffmpeg
import numpy as np

from evaluator.games.engine import LocalSource
from evaluator.games.settings import GameSettings
from procgen_kit.sampling.episodes import VideoRecorder


def test_a_one_step_episode_is_recorded_as_a_video(tmp_path):
    with closing(LocalSource(np.random.SeedSequence(0), 1000, 0)) as source:
        source.on_step = VideoRecorder(tmp_path, "maze", slots=128)
        games = source.open(GameSettings(env_name="maze"), 128)
        ended = games.step(np.resize([1, 3, 5, 7], 128)).ends.sum()
    frames = [imageio_ffmpeg.count_frames_and_secs(path)[0] for path in tmp_path.iterdir()]
    assert ended and frames == [1] * ended
