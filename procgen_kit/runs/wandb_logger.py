"""Send a run's metrics and videos to Weights & Biases, through Ray's own integration."""

import secrets
from typing import Any

from evaluator.games.interface import GameSource
from procgen_kit.experiment.experiment import Experiment, WandbSettings
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import scalars
from procgen_kit.sampling.episodes import VideoRecorder


class WandbLogger:
    def __init__(
        self, run: RunFolder, experiment: Experiment, settings: WandbSettings, source: GameSource
    ) -> None:
        from ray.air.integrations.wandb import setup_wandb

        self._interval, self._source = settings.video_interval, source
        self._game, self._videos = experiment.config.env_config.env_name, run.path / "videos"
        self._sent = set(self._videos.glob("*.mp4"))
        # Kept in the folder, so that a resumed run goes on as the same one, on any machine.
        if not (known := run.path / "wandb-id").exists():
            known.write_text(secrets.token_hex(8))
        self._wandb = setup_wandb(
            experiment.resolved(),
            rank_zero_only=False,
            trial_id=known.read_text(),
            trial_name=f"{run.path.parent.name}/{run.path.name}",
            group=experiment.name,
            project=settings.project,
            entity=settings.entity,
            dir=str(run.path),
            resume="allow",
        )
        self._wandb.define_metric("*", step_metric="timesteps_total")
        self._film()

    def log(self, row: dict[str, Any]) -> None:
        import wandb

        sent: dict[str, Any] = dict(scalars(row))
        for path in sorted(set(self._videos.glob("*.mp4")) - self._sent):
            sent["video"] = wandb.Video(str(path), format="mp4")
            self._sent.add(path)
        self._wandb.log(sent)
        camera = self._source.on_step
        if isinstance(camera, VideoRecorder) and not camera.filming:
            self._source.on_step = None  # While it is set, each step's frames are copied.
        if self._interval and row["training_iteration"] % self._interval == 0:
            self._film()

    def close(self) -> None:
        self._wandb.finish()

    def _film(self) -> None:
        """The first env, from now to its episode's end, unless that is being filmed already."""
        if self._interval and not self._source.on_step:
            self._videos.mkdir(exist_ok=True)
            self._source.on_step = VideoRecorder(self._videos, self._game, slots=1)
