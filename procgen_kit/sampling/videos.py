"""Film episodes as the engine draws them, beneath all wrappers."""

from pathlib import Path

import imageio_ffmpeg
import numpy as np
from numpy.typing import NDArray

from evaluator.games.interface import Games, Step

MOST_VIDEOS = 8


class Camera:
    """Set as a source's `on_step`, it films the first episode of each of the first few slots."""

    def __init__(self, folder: Path, game: str, slots: int = MOST_VIDEOS) -> None:
        self._folder, self._game = folder, game
        self._reels: dict[int, list[NDArray[np.uint8]]] = {slot: [] for slot in range(slots)}

    @property
    def filming(self) -> bool:
        return bool(self._reels)

    def __call__(self, games: Games, step: Step) -> None:
        for slot in list(self._reels):
            if (i := slot - games.first_slot) not in range(games.count):
                continue
            self._reels[slot].append(step.frames[i].copy())
            if step.ends[i]:
                self._write(self._reels.pop(slot))

    def _write(self, frames: list[NDArray[np.uint8]]) -> None:
        number = 1
        while (path := self._folder / f"{self._game}-{number:03}.mp4").exists():
            number += 1
        enlarge = ["-vf", "scale=512:512:flags=neighbor"]
        writer = imageio_ffmpeg.write_frames(
            path.absolute(), (64, 64), fps=15, output_params=enlarge
        )
        writer.send(None)
        for frame in frames:
            writer.send(frame)
        writer.close()
