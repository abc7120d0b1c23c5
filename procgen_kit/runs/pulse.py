"""The check made many times a second while training: is it time to stop, and how far is it?"""

import math
from collections import deque

from evaluator.games.interface import GameSource
from procgen_kit.experiment.experiment import Stop
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.progress import Progress
from procgen_kit.runs.tally import Tally

INTERRUPTED = "interrupted"
_REPORT_EVERY_S = 0.25


class Stopped(BaseException):
    """Unwinds training from wherever it is. Not an `Exception`, so that nothing swallows it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Pulse:
    def __init__(self, run: RunFolder, stop: Stop, tally: Tally, source: GameSource) -> None:
        self._save_seconds = 0.5  # The longest that a checkpoint has taken to write, or a guess.
        self._run, self._stop, self._tally, self._source = run, stop, tally, source
        self._last_beat = self._last_report = tally.seconds
        self._gaps = [0.0, 0.0]  # The longest between beats, in the last batch and in this one.
        self._batch_starts: deque[tuple[float, int]] = deque(maxlen=6)
        self._phase, self._phase_began = "starting", tally.seconds

    def begin_batch(self) -> None:
        self._batch_starts.append((self._tally.seconds, self._tally.steps))
        self._gaps = [self._gaps[1], 0.0]

    def allow_for_saving(self, seconds: float) -> None:
        self._save_seconds = max(self._save_seconds, seconds)

    def beat(self, phase: str, done: float) -> None:
        """Note that `done` of `phase` is behind. Raises `Stopped` if training must end here."""
        now = self._tally.seconds
        if phase != self._phase:
            self._phase, self._phase_began = phase, self._last_beat
        self._gaps[1], self._last_beat = max(self._gaps[1], now - self._last_beat), now
        if now - self._last_report >= _REPORT_EVERY_S or self._out_of_time():
            self._last_report = now
            self.report(phase, done)
            if reason := self._cut_short():
                raise Stopped(reason)

    def reason_to_stop(self, batch_steps: int) -> str | None:
        """Why a further batch, of `batch_steps`, should not be begun."""
        stop, mean = self._stop, self._tally.mean_return
        if batch_steps > self._source.budget().steps:
            return "timesteps_total"
        if self._tally.iteration >= (stop.training_iteration or math.inf):
            return "training_iteration"
        # A mean over the first few episodes could meet the target by luck.
        enough, target = (
            len(self._tally.recent) == self._tally.recent.maxlen,
            stop.episode_reward_mean,
        )
        if enough and mean is not None and target is not None and mean >= target:
            return "episode_reward_mean"
        return self._cut_short()

    def report(self, phase: str, done: float = 0.0, reason: str | None = None) -> None:
        tally, rate = self._tally, self._rate(done)
        left = None
        if rate:
            left = min(self._source.budget().steps / rate, self._seconds_allowed())
            if phase == "learning" and done:
                updating = (tally.seconds - self._phase_began) * (1 / done - 1)
                left = min(left + updating, self._seconds_allowed())
        left = left if left is not None and math.isfinite(left) else None
        Progress(
            phase, done, tally.steps, tally.seconds, rate, left, tally.mean_return, reason
        ).write(self._run)

    def _cut_short(self) -> str | None:
        if self._run.stop_request.exists():
            return INTERRUPTED
        return "time_total_s" if self._out_of_time() else None

    def _seconds_allowed(self) -> float:
        own = (self._stop.time_total_s or math.inf) - self._tally.seconds
        return min(own, self._source.budget().seconds)

    def _out_of_time(self) -> bool:
        """Whether going on to the next beat might leave too little time to save."""
        return self._seconds_allowed() <= 2 * (max(self._gaps) + self._save_seconds)

    def _rate(self, done: float) -> float | None:
        """Steps a second over whole batches; during the first, projected from its update so far."""
        if not self._batch_starts:
            return None
        (began, steps_then), (latest, steps_now) = self._batch_starts[0], self._batch_starts[-1]
        if steps_now > steps_then:
            return (steps_now - steps_then) / (latest - began)
        if self._phase != "learning" or not done:
            return None
        learning = (self._tally.seconds - self._phase_began) / done
        return (self._tally.steps - steps_then) / (self._phase_began - began + learning)
