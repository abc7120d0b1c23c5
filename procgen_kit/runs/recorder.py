"""What a run writes down as it goes: a row of metrics for each batch, and checkpoints."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from evaluator.games.interface import Episode
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.runs.callbacks import Callbacks, CustomMetrics
from procgen_kit.runs.checkpoints import CheckpointRanking, write_checkpoint
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import MetricsLog, read_metrics
from procgen_kit.runs.monitor import Counters, summarise_episodes


class Recorder:
    def __init__(
        self, run: RunFolder, experiment: Experiment, counters: Counters, hooks: Callbacks
    ) -> None:
        self._run, self._experiment, self._counters, self._hooks = run, experiment, counters, hooks
        self._log = MetricsLog(run.path, counters.steps)
        self._custom = CustomMetrics()
        window = experiment.config.metrics_num_episodes_for_smoothing
        self._ranking = CheckpointRanking(window, read_metrics(run.path))

    def add_episodes(self, episodes: list[Episode]) -> None:
        self._counters.add(episodes)
        for episode in episodes:
            self._custom.add(self._hooks.on_episode_end(episode))

    def add_batch(self, batch: Mapping[str, Any]) -> None:
        self._custom.add(self._hooks.on_batch(batch))

    def write_row(self, steps: int, seconds: float, sections: dict[str, Any]) -> dict[str, Any]:
        """Close the account of a batch that took `steps` and `seconds`."""
        counters = self._counters
        counters.iteration += 1
        row = {
            "training_iteration": counters.iteration,
            "timesteps_total": counters.steps,
            "time_total_s": counters.seconds,
            "time_this_iter_s": seconds,
            "steps_per_second": steps / seconds,
            "episodes_total": counters.episodes,
            **summarise_episodes(counters.recent, self._experiment.config.env_config.score_range),
            **sections,
        }
        self._custom.add(self._hooks.on_result(row | {"custom_metrics": self._custom.means()}))
        row["custom_metrics"], self._custom = self._custom.means(), CustomMetrics()
        self._log.append(row)
        self._ranking.note(row)
        return row

    @property
    def checkpoint_due(self) -> bool:
        every = self._experiment.checkpoint_freq
        return every > 0 and self._counters.iteration % every == 0

    def write_checkpoint(self, state: Callable[[], dict[str, Any]]) -> float:
        """Save `state()`, and only then drop older checkpoints. Returns the seconds it took."""
        began, experiment, steps = time.monotonic(), self._experiment, self._counters.steps
        if not (path := self._run.checkpoint_path(steps)).exists():
            write_checkpoint(path, experiment.name, experiment.resolved(), steps, state())
        if keep := experiment.keep_checkpoints_num:
            self._drop_all_but(max(keep, experiment.rollout.ensemble))
        return time.monotonic() - began

    def close(self) -> None:
        self._log.close()

    def _drop_all_but(self, keep: int) -> None:
        """The best is spared too, or as many of the best as the rollout will play."""
        latest, spared, how = (
            self._run.checkpoints(),
            self._run.spared_checkpoints(),
            self._experiment.rollout,
        )
        count = how.ensemble if how.checkpoint == "best" else 1
        best = self._ranking.worst_first([*latest, *spared])[-count:]
        for old in [*latest[:-keep], *spared]:
            if old in best:
                old.rename(old.with_name(old.name.replace("step-", "best-")))
            else:
                old.unlink()
