"""Count a run's steps, time and episodes, stop it at its limits, and report its progress."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaluator.documents.errors import Failure
from evaluator.documents.storage import Format
from evaluator.games.interface import Episode, GameSource
from procgen_kit.experiment.experiment import Stop
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.returns import RecentEpisodes

PROGRESS = Format("procgen-kit progress", 2)
INTERRUPTED = "interrupted"
_REPORT_EVERY_S = 0.25
# `budget_used` ignores this first fraction of the time limit. Otherwise start-up would put the
# clock ahead of the steps, and a run with time to spare would not be reproducible from its seed.
_START_UP_FRACTION = 0.05


@dataclass(frozen=True)
class Progress:
    """`progress.json`, which the progress bar and the watchdog read."""

    phase: str = "starting"
    """One of starting, sampling, learning and testing; finally stopped or failed."""
    phase_done: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    steps_per_second: float | None = None
    seconds_left: float | None = None
    mean_return: float | None = None
    reason: str | None = None
    """The key of `stop` that ended the run, or `interrupted`; for a failure, what went wrong."""
    score: float | None = None
    diverged: bool = False

    def write(self, run: RunFolder) -> None:
        PROGRESS.write(run.path / "progress.json", dataclasses.asdict(self), durable=False)

    @classmethod
    def read(cls, run: RunFolder) -> "Progress":
        stored = PROGRESS.read(run.path / "progress.json")
        stored.setdefault("diverged", "NaN or infinity" in str(stored.get("reason")))  # Version 1.
        return cls(**stored)


class TrainingFailed(Failure):
    def __init__(self, reason: str, run: RunFolder | None) -> None:
        super().__init__(reason, run)  # Pickling needs both.
        self.run = run

    def __str__(self) -> str:
        return self.args[0]


def fail_run(
    run: RunFolder, reason: str, kind: type[TrainingFailed] = TrainingFailed, diverged: bool = False
) -> Failure:
    """Mark the run as failed in `progress.json`, and return the exception to raise."""
    Progress("failed", reason=reason, diverged=diverged).write(run)
    run.stop_request.unlink(missing_ok=True)
    return kind(reason, run)


class Counters:
    def __init__(
        self, source: GameSource, started: float, settings: AlgorithmSettings, saved: dict[str, Any]
    ) -> None:
        """Count on from `saved`. The clock runs from `started`, the command's Unix start time."""
        self.iteration: int = saved.get("iteration", 0)
        self.episodes: int = saved.get("episodes", 0)
        self._steps_before: int = saved.get("steps", 0)
        self._saved_balanced_return: float | None = saved.get("balanced_return")
        self.recent = RecentEpisodes(settings)
        self._source = source
        self._zero: float = time.monotonic() - (time.time() - started) - saved.get("seconds", 0.0)

    @property
    def steps(self) -> int:
        return self._steps_before + self._source.steps

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._zero

    @property
    def latest_balanced_return(self) -> float | None:
        """The balanced return, or the checkpoint's until a resumed run has its own."""
        own = self.recent.summary()["episode_reward_mean"]
        return self._saved_balanced_return if own is None else own

    def add(self, episodes: Sequence[Episode]) -> None:
        self.episodes += len(episodes)
        for episode in episodes:
            self.recent.add(episode)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "seconds": self.seconds,
            "iteration": self.iteration,
            "episodes": self.episodes,
            "balanced_return": self.latest_balanced_return,
        }


class Stopped(BaseException):
    """Ends training in mid-batch. It is not an `Exception`, so no plugin swallows it by mistake."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class StopMonitor:
    def __init__(self, run: RunFolder, stop: Stop, counters: Counters, source: GameSource) -> None:
        self._save_seconds = 0.5  # The slowest checkpoint write so far, or this guess.
        self._run, self._stop, self._counters, self._source = run, stop, counters, source
        self._last_heartbeat = self._last_report = counters.seconds
        self._gaps = [0.0, 0.0]  # The longest gap between heartbeats: last batch, this batch.
        self._batch_starts: deque[tuple[float, int]] = deque(maxlen=6)
        self._phase, self._phase_began = "starting", counters.seconds

    def begin_batch(self) -> None:
        if not self._batch_starts:
            self.report("sampling")
        self._batch_starts.append((self._counters.seconds, self._counters.steps))
        self._gaps = [self._gaps[1], 0.0]

    def add_save_time(self, seconds: float) -> None:
        self._save_seconds = max(self._save_seconds, seconds)

    def heartbeat(self, phase: str, done: float) -> None:
        """Report the finished fraction of `phase`. Raises `Stopped` if training must end now."""
        now = self._counters.seconds
        if phase != self._phase:
            self._phase, self._phase_began = phase, self._last_heartbeat
        self._gaps[1], self._last_heartbeat = max(self._gaps[1], now - self._last_heartbeat), now
        if now - self._last_report >= _REPORT_EVERY_S or self._out_of_time():
            self._last_report = now
            self.report(phase, done)
            if reason := self._reason_to_stop_now():
                raise Stopped(reason)

    def reason_to_stop(self, batch_steps: int) -> str | None:
        """The limit that forbids another batch of `batch_steps`, or None."""
        stop, mean = self._stop, self._counters.latest_balanced_return
        if batch_steps > self._source.budget().steps:
            return "timesteps_total"
        if self._counters.iteration >= (stop.training_iteration or math.inf):
            return "training_iteration"
        target = stop.episode_reward_mean
        if mean is not None and target is not None and mean >= target:
            return "episode_reward_mean"
        return self._reason_to_stop_now()

    def budget_used(self, share: float) -> float:
        """The fraction used, from 0 to 1, of whichever limit is closest to being reached.

        `share` is the step and time limits as a fraction of the whole run's, as in a sweep's stage.
        """
        counters = self._counters
        steps = counters.steps / (counters.steps + self._source.budget().steps)
        batches = counters.iteration / (self._stop.training_iteration or math.inf)
        seconds = counters.seconds / (counters.seconds + max(0.0, self._seconds_allowed()))
        seconds = (seconds - _START_UP_FRACTION) / (1 - _START_UP_FRACTION)
        return max(share * steps, share * seconds, batches)

    def report(self, phase: str, done: float = 0.0, reason: str | None = None) -> None:
        counters, rate = self._counters, self._rate(done)
        left = None
        if rate:
            left = min(self._source.budget().steps / rate, self._seconds_allowed())
            if phase == "learning" and done:
                updating = (counters.seconds - self._phase_began) * (1 / done - 1)
                left = min(left + updating, self._seconds_allowed())
        left = left if left is not None and math.isfinite(left) else None
        recent = counters.recent.summary()
        mean, score = recent["episode_reward_mean"], recent["score"]
        Progress(
            phase, done, counters.steps, counters.seconds, rate, left, mean, reason, score
        ).write(self._run)

    def _reason_to_stop_now(self) -> str | None:
        if self._run.stop_request.exists():
            return INTERRUPTED
        return "time_total_s" if self._out_of_time() else None

    def _seconds_allowed(self) -> float:
        own = (self._stop.time_total_s or math.inf) - self._counters.seconds
        return min(own, self._source.budget().seconds)

    def _out_of_time(self) -> bool:
        """Whether training until the next heartbeat might leave too little time to save."""
        return self._seconds_allowed() <= 2 * (max(self._gaps) + self._save_seconds)

    def _rate(self, done: float) -> float | None:
        """Steps per second over recent batches. In the first batch, it is extrapolated."""
        if not self._batch_starts:
            return None
        (began, steps_then), (latest, steps_now) = self._batch_starts[0], self._batch_starts[-1]
        if steps_now > steps_then:
            return (steps_now - steps_then) / (latest - began)
        if self._phase != "learning" or not done:
            return None
        learning = (self._counters.seconds - self._phase_began) / done
        return (self._counters.steps - steps_then) / (self._phase_began - began + learning)
