"""A rollout's episodes: a fixed list of levels, each played once by whichever env's turn it is."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluator.games.engine import SingleEpisode, check_actions
from evaluator.games.interface import EARLY_RESET, EpisodeOutcome, RuleBroken
from evaluator.games.settings import GameSettings
from evaluator.proxy.protocol import SharedBuffer
from evaluator.proxy.videos import RolloutVideos, Video

SPARE_EPISODE_STEPS = 1000


def rollout_levels(secret: int, settings: GameSettings, episodes: int) -> list[int]:
    """Return the level of each episode. Nothing that the agent does can change the list."""
    levels = settings.level_range
    return np.random.default_rng(secret).integers(levels.start, levels.stop, episodes).tolist()


@dataclass
class Slot:
    """One env of the agent's. Once it has no `episode` it is spare, and its frame is fixed."""

    index: int
    frame: NDArray[np.uint8]
    episode: SingleEpisode | None = None
    video: Video | None = None
    episodes_begun: int = 0


class RolloutEpisodes:
    def __init__(
        self,
        secret: int,
        settings: GameSettings,
        episodes: int,
        on_episode: Callable[[float], None],
        videos: RolloutVideos,
    ) -> None:
        self.steps = 0
        self.engine_seconds = 0.0
        """The CPU time of the scored episodes. An agent could inflate their wall-clock time."""
        self.declared_slots = self.envs_never_stepped = 0
        self._settings, self._on_episode, self._videos = settings, on_episode, videos
        self._levels = rollout_levels(secret, settings, episodes)
        self.outcomes: list[EpisodeOutcome] = []
        self._begun = 0
        self._slots: list[Slot] = []
        self._closed: list[Slot] = []
        # This engine stays open, since the library would unload its images with its last engine.
        self._first_level = SingleEpisode(settings, self._levels[0])

    @property
    def over(self) -> bool:
        return len(self.outcomes) == len(self._levels)

    def take_slots(self, count: int) -> list[Slot]:
        """Return `count` slots. Closed ones are resumed once all declared slots are open."""
        resumed = []
        if len(self._slots) + count > self.declared_slots:
            self._closed.sort(key=lambda slot: (not slot.episode, slot.index))
            resumed, self._closed = self._closed[:count], self._closed[count:]
        indices = range(len(self._slots), len(self._slots) + count - len(resumed))
        new = [Slot(index, self._first_level.frame) for index in indices]
        self._slots += new
        started = time.thread_time()
        for slot in new:
            self._begin_episode(slot)
        if new and new[0].episode:
            self.engine_seconds += time.thread_time() - started
        return resumed + new

    def release(self, slots: list[Slot]) -> None:
        self._closed += slots

    def step(
        self, slots: list[Slot], rows: list[int], actions: list[int], buffer: SharedBuffer
    ) -> None:
        """Step the given `rows`, which must be live. A closed slot may replace a finished one."""
        started = time.thread_time()
        for row in rows:
            slot = slots[row]
            assert slot.episode
            if slot.video:
                slot.video.add(slot.frame)
            reward, ended = slot.episode.step(actions[row])
            if reward:
                buffer.rewards[row] = reward
            if ended:
                self._end_episode(slot, slot.episode)
                slot = slots[row] = slot if slot.episode else self._replace_with_closed(slot)
                buffer.ends[row], buffer.live[row] = True, bool(slot.episode)
            buffer.frames[row] = slot.frame
        self.steps += len(rows)
        self.engine_seconds += time.thread_time() - started

    def mistakes(self) -> Iterator[str]:
        """Yield the ways in which the agent's use of its envs leaves episodes unplayed."""
        if len(self._slots) < self.declared_slots:
            yield (
                f"The rollout declared slots={self.declared_slots} but opened {len(self._slots)} "
                "envs. Episodes that are shared out to the others are never played: omit `slots`."
            )
        if (unused := self.envs_never_stepped) and self.steps:
            yield (
                f"The agent never stepped {unused} of its {len(self._slots)} envs. "
                "In a full rollout every open env gets episodes to play, so close unused ones."
            )

    def _replace_with_closed(self, finished: Slot) -> Slot:
        """Return a closed slot that is at the start of an episode, or else `finished`.

        An agent that declares `slots` may count each env's episodes, so its shares stay fixed.
        """
        for index, closed in enumerate(() if self.declared_slots else self._closed):
            if closed.episode and not closed.episode.steps:
                self._closed[index] = finished
                return closed
        return finished

    def _begin_episode(self, slot: Slot) -> None:
        """Give the slot the next level, unless it has had its share of the episodes."""
        total, slots = len(self._levels), max(self.declared_slots, len(self._slots))
        share = len(range(slot.index, total, slots))
        slot.episode = slot.video = None
        if slot.episodes_begun < share and self._begun < total:
            slot.episode = SingleEpisode(self._settings, self._levels[self._begun])
            slot.frame, slot.video = slot.episode.frame, self._videos.begin()
            slot.episodes_begun += 1
            self._begun += 1

    def _end_episode(self, slot: Slot, episode: SingleEpisode) -> None:
        if slot.video:
            slot.video.raw_return = episode.raw_return
        episode.close()
        assert episode.outcome
        self.outcomes.append(episode.outcome)
        self._on_episode(episode.raw_return)
        self._begin_episode(slot)


class RolloutEnvs:
    """The slots that one client connection steps together."""

    def __init__(self, rollout: RolloutEpisodes, buffer: SharedBuffer) -> None:
        self._rollout, self._buffer = rollout, buffer
        self._slots = rollout.take_slots(len(buffer.frames))
        self._live_rows = [row for row, slot in enumerate(self._slots) if slot.episode]
        self._never_stepped = len(self._slots)
        rollout.envs_never_stepped += self._never_stepped
        self._idle_steps = self._rollout_steps_seen = 0
        for row, slot in enumerate(self._slots):
            buffer.frames[row], buffer.live[row] = slot.frame, bool(slot.episode)

    def step(self, actions: NDArray[np.int32]) -> None:
        values = check_actions(actions)
        self._buffer.rewards[:], self._buffer.ends[:] = 0, False
        self._mark_as_used()
        if self._live_rows:
            self._rollout.step(self._slots, self._live_rows, values, self._buffer)
            self._live_rows = [row for row in self._live_rows if self._slots[row].episode]
        else:
            self._buffer.ends[:] = self._spare_episode_ends()

    def reset(self) -> None:
        if any(slot.episode and slot.episode.steps for slot in self._slots):
            raise RuleBroken(EARLY_RESET)

    def close(self) -> None:
        if not self._rollout.steps:  # Once play has begun, a close may be the agent exiting.
            self._mark_as_used()
        self._rollout.release(self._slots)

    def _mark_as_used(self) -> None:
        self._rollout.envs_never_stepped -= self._never_stepped
        self._never_stepped = 0

    def _spare_episode_ends(self) -> bool:
        """End an empty episode only for an agent that is evidently waiting for one.

        An agent that counts ends, to know when to stop, must otherwise see only the scored ones.
        """
        if self._rollout_steps_seen != self._rollout.steps:
            self._rollout_steps_seen, self._idle_steps = self._rollout.steps, 0
        self._idle_steps += 1
        return self._rollout.over or self._idle_steps % SPARE_EPISODE_STEPS == 0
