"""Record episodes as they are played: as videos, or as a dataset of frames and actions."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.storage import Format, atomic_file
from evaluator.games.engine import SingleEpisode
from evaluator.games.interface import FRAME_SHAPE, Episode, Games, PlayedStep
from evaluator.games.native import RENDERED_SIZE
from evaluator.games.settings import GameSettings
from evaluator.proxy.videos import write_video
from procgen_kit.learning.saliency import with_saliency_beside
from procgen_kit.sampling.episode_quota import EpisodeQuota

DATASET = Format("procgen-kit dataset", 1)
MAX_VIDEOS = 8

Image = NDArray[np.uint8]


@dataclass
class _Clip:
    frames: list[Image] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)
    saliency: list[NDArray[np.float32]] = field(default_factory=list)


class VideoRecorder:
    """A `GameSource.on_step` callback that records the first `slots` envs until an episode ends.

    An env's first episode is played again in an engine that draws it at 512 × 512. Any other
    episode, and one whose level the judge hides, is recorded as the agent's 64 × 64 frames.
    """

    def __init__(self, folder: Path, slots: int = MAX_VIDEOS, first_episodes: bool = True) -> None:
        self._folder, self._first_episodes = folder, first_episodes
        self._clips = {slot: _Clip() for slot in range(slots)}
        self.saliency: dict[int, NDArray[np.float32]] = {}
        """The saliency map of each env's latest observation, by slot, to show beside its frames."""

    @property
    def recording(self) -> list[int]:
        return list(self._clips)

    def __call__(self, games: Games, step: PlayedStep) -> None:
        for slot, clip in list(self._clips.items()):
            if (i := slot - games.first_slot) not in range(games.count):
                continue
            clip.frames.append(step.frames[i].copy())
            clip.actions.append(step.actions.item(i))
            if slot in self.saliency:
                clip.saliency.append(self.saliency[slot])
            if i in step.ended:
                self._write(self._clips.pop(slot), games.settings, step.ended[i].level_seed)

    def _write(self, clip: _Clip, settings: GameSettings, level: int | None) -> None:
        images: Iterator[Image] = iter(clip.frames)
        if self._first_episodes and level is not None:
            images = _rendered(settings, level, clip.actions)
        if clip.saliency:
            images = map(with_saliency_beside, images, clip.saliency)
        number = 1
        while (path := self._folder / f"{settings.env_name}-{number:03}.mp4").exists():
            number += 1
        write_video(images, path, height=RENDERED_SIZE, crf=25)


def _rendered(settings: GameSettings, level: int, actions: list[int]) -> Iterator[Image]:
    with closing(SingleEpisode(settings, level, can_render=True)) as episode:
        for action in actions:
            yield episode.render()
            episode.step(action)


class _UnfinishedEpisode:
    def __init__(self, folder: Path) -> None:
        # On disk, because 64 episodes of bigfish can hold 4.7 GB of frames.
        self.frames = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.actions: list[int] = []
        self.rewards: list[float] = []

    def write(self, path: Path) -> None:
        self.frames.seek(0)
        frames = np.frombuffer(self.frames.read(), np.uint8).reshape(-1, *FRAME_SHAPE)
        actions, rewards = np.array(self.actions, np.int64), np.array(self.rewards, np.float32)
        with atomic_file(path) as file:
            np.savez_compressed(file, frames=frames, actions=actions, rewards=rewards)


class DatasetRecorder:
    """A `GameSource.on_step` callback that stores the episodes that a rollout counts."""

    def __init__(self, folder: Path, episodes: int, envs: int) -> None:
        folder.mkdir(exist_ok=True)
        (folder / ".dataset").touch()  # This marker keeps the folder out of submission snapshots.
        self._folder = folder
        self._quota = EpisodeQuota(episodes, envs)
        self._unfinished: dict[int, _UnfinishedEpisode] = {}
        self._finished: dict[str, Episode] = {}

    def __call__(self, games: Games, step: PlayedStep) -> None:
        for i, slot in enumerate(range(games.first_slot, games.first_slot + games.count)):
            if not self._quota.playing[slot]:
                continue
            if slot not in self._unfinished:
                self._unfinished[slot] = _UnfinishedEpisode(self._folder)
            episode = self._unfinished[slot]
            episode.frames.write(step.frames[i].tobytes())
            episode.actions.append(step.actions.item(i))
            episode.rewards.append(step.rewards.item(i))
            if i in step.ended:
                name = f"episode-{len(self._finished):06}.npz"
                episode.write(self._folder / name)
                self._unfinished.pop(slot).frames.close()
                self._finished[name] = step.ended[i]
                self._quota.end_episode(slot)

    def write_index(self, description: dict[str, object]) -> None:
        episodes = [
            {"file": name, "level_seed": e.level_seed, "return": e.raw_return, "steps": e.steps}
            for name, e in self._finished.items()
        ]
        DATASET.write(self._folder / "dataset.json", description | {"episodes": episodes})

    def close(self) -> None:
        for episode in self._unfinished.values():
            episode.frames.close()
