"""Record videos of a rollout's first episodes. They are encoded after the agent has exited."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.storage import Format

VIDEOS = Format("procgen-kit videos", 1)
VIDEOS_PER_ROLLOUT = 3
FRAMES_PER_SECOND = 15  # The speed at which people play Procgen.
MAX_FRAMES = 30 * FRAMES_PER_SECOND


@dataclass
class Video:
    frames: list[NDArray[np.uint8]] = field(default_factory=list)
    steps: int = 0
    raw_return: float | None = None
    """None until the episode has ended."""

    def add(self, frame: NDArray[np.uint8]) -> None:
        self.steps += 1
        if self.steps <= MAX_FRAMES:
            self.frames.append(frame.copy())


class RolloutVideos:
    def __init__(self, folder: Path | None) -> None:
        """With no `folder`, nothing is recorded."""
        self._folder = folder
        self._videos: list[Video] = []

    def begin(self) -> Video | None:
        """Return a video for the episode that is beginning, or None if there are enough videos."""
        if not self._folder or len(self._videos) == VIDEOS_PER_ROLLOUT:
            return None
        self._videos.append(Video())
        return self._videos[-1]

    def write(self) -> None:
        videos = {f"episode-{i}.mp4": v for i, v in enumerate(self._videos, 1) if v.frames}
        if not (self._folder and videos):
            return
        self._folder.mkdir(exist_ok=True)
        for name, video in videos.items():
            # Doubling the size keeps each pixel's colour, which H.264 stores at half resolution.
            write_video(video.frames, self._folder / name, height=128, crf=28)
        index = [{"file": n, "steps": v.steps, "return": v.raw_return} for n, v in videos.items()]
        VIDEOS.write(self._folder / "videos.json", {"videos": index})


def write_video(frames: Iterable[NDArray[np.uint8]], path: Path, height: int, crf: int) -> None:
    """Write an MP4, scaled to `height` pixels. `crf` is H.264's quality: lower is better."""
    import imageio_ffmpeg  # Late, since an agent's environment needs only the client's libraries.

    first = next(frames := iter(frames))
    encoding = ["-vf", f"scale=-2:{height}:flags=neighbor", "-crf", str(crf)]
    # Unless the codec is named, the library runs ffmpeg twice more to choose one.
    options = {"codec": "libx264", "fps": FRAMES_PER_SECOND, "quality": None}
    writer = imageio_ffmpeg.write_frames(
        path.absolute(), first.shape[1::-1], output_params=encoding, **options
    )
    writer.send(None)
    for frame in itertools.chain([first], frames):
        writer.send(frame)
    writer.close()
