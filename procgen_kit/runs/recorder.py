"""Record a run as it trains: metrics for each batch, checkpoints, and Weights & Biases."""

import secrets
from collections.abc import Mapping
from typing import Any

from evaluator.games.interface import Episode, GameSource
from procgen_kit.experiment.experiment import Experiment, WandbSettings
from procgen_kit.runs.callbacks import Callbacks, CustomMetrics
from procgen_kit.runs.checkpoints import (
    CheckpointRanking,
    StoredOnce,
    instances_in,
    write_checkpoint,
    write_stored_once,
)
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import MetricsLog, read_metrics, scalars
from procgen_kit.runs.monitor import Counters
from procgen_kit.sampling.recording import VideoRecorder


class Recorder:
    def __init__(
        self,
        run: RunFolder,
        experiment: Experiment,
        counters: Counters,
        callbacks: Callbacks,
        source: GameSource,
    ) -> None:
        self._run, self._experiment, self._counters, self._callbacks = (
            run,
            experiment,
            counters,
            callbacks,
        )
        self._log = MetricsLog(run.path, counters.steps)
        self._custom = CustomMetrics()
        window = experiment.config.metrics_num_episodes_for_smoothing
        self._ranking = CheckpointRanking(window, read_metrics(run.path))
        self._wandb = experiment.wandb and WandbLogger(run, experiment, experiment.wandb, source)

    def add_episodes(self, episodes: list[Episode]) -> None:
        self._counters.add(episodes)
        for episode in episodes:
            self._custom.add(self._callbacks.on_episode_end(episode))

    def add_batch(self, batch: Mapping[str, Any]) -> None:
        self._custom.add(self._callbacks.on_batch(batch))

    def write_row(self, steps: int, seconds: float, sections: dict[str, Any]) -> dict[str, Any]:
        """Log and return the metrics of a batch that took `steps` and `seconds`."""
        counters = self._counters
        counters.iteration += 1
        row = {
            "training_iteration": counters.iteration,
            "timesteps_total": counters.steps,
            "time_total_s": counters.seconds,
            "time_this_iter_s": seconds,
            "steps_per_second": steps / seconds,
            "episodes_total": counters.episodes,
            **counters.recent.summary(),
            **sections,
        }
        self._custom.add(self._callbacks.on_result(row | {"custom_metrics": self._custom.means()}))
        row["custom_metrics"], self._custom = self._custom.means(), CustomMetrics()
        self._log.append(row)
        self._ranking.add(row)
        if self._wandb:
            self._wandb.log(row)
        return row

    @property
    def checkpoint_due(self) -> bool:
        every = self._experiment.checkpoint_freq
        return every > 0 and self._counters.iteration % every == 0

    def write_checkpoint(self, state: dict[str, Any], with_replay: bool) -> None:
        """Save `state`, and only then delete the older checkpoints and their replay data."""
        experiment, steps, folder = self._experiment, self._counters.steps, self._run.replay_folder
        if not (path := self._run.checkpoint_path(steps)).exists():
            replay = instances_in(state, StoredOnce) if with_replay else ()
            kept = {write_stored_once(folder, data) for data in replay}
            write_checkpoint(path, experiment.name, experiment.resolved(), steps, state)
            for old in set(folder.glob("*.npz")) - kept:
                old.unlink()
        if keep := experiment.keep_checkpoints_num:
            self._delete_old_checkpoints(max(keep, experiment.rollout.ensemble))

    def close(self) -> None:
        self._log.close()
        if self._wandb:
            self._wandb.close()
            self._wandb = None

    def _delete_old_checkpoints(self, keep: int) -> None:
        """Delete all but the latest `keep` and the best (several, for an ensemble of the best)."""
        latest = self._run.checkpoints()
        spared = self._run.best_checkpoints()
        rollout = self._experiment.rollout
        count = rollout.ensemble if rollout.checkpoint == "best" else 1
        best = self._ranking.worst_first([*latest, *spared])[-count:]
        for old in [*latest[:-keep], *spared]:
            if old in best:
                old.rename(old.with_name(old.name.replace("step-", "best-")))
            else:
                old.unlink()


class WandbLogger:
    """Sends metrics and videos to Weights & Biases, through Ray's integration."""

    def __init__(
        self, run: RunFolder, experiment: Experiment, settings: WandbSettings, source: GameSource
    ) -> None:
        from ray.air.integrations.wandb import setup_wandb

        self._interval, self._source = settings.video_interval, source
        self._videos = run.path / "videos"
        self._sent = set(self._videos.glob("*.mp4"))
        # The id is kept in the run's folder, so that a resumed run continues the same W&B run.
        if not (id_file := run.path / "wandb-id").exists():
            id_file.write_text(secrets.token_hex(8))
        self._wandb = setup_wandb(
            experiment.resolved(),
            rank_zero_only=False,
            trial_id=id_file.read_text(),
            trial_name=f"{run.path.parent.name}/{run.path.name}",
            group=experiment.name,
            project=settings.project,
            entity=settings.entity,
            dir=str(run.path),
            resume="allow",
        )
        self._wandb.define_metric("*", step_metric="timesteps_total")
        self._record_video()

    def log(self, row: dict[str, Any]) -> None:
        import wandb

        sent: dict[str, Any] = dict(scalars(row))
        for path in sorted(set(self._videos.glob("*.mp4")) - self._sent):
            sent["video"] = wandb.Video(str(path), format="mp4")
            self._sent.add(path)
        self._wandb.log(sent)
        recorder = self._source.on_step
        if isinstance(recorder, VideoRecorder) and not recorder.recording:
            self._source.on_step = None  # Any `on_step` hook costs a copy of each step's frames.
        if self._interval and row["training_iteration"] % self._interval == 0:
            self._record_video()

    def close(self) -> None:
        self._wandb.finish()

    def _record_video(self) -> None:
        """Record the first env until its episode ends, unless a recording is in progress."""
        if self._interval and not self._source.on_step:
            self._videos.mkdir(exist_ok=True)
            self._source.on_step = VideoRecorder(self._videos, slots=1, first_episodes=False)
