"""Read a run's folder: its curves, how it ended, and every valid measurement of its result."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.games.settings import GameSettings
from evaluator.rules.ranges import longest_episode
from evaluator.scoring.statistics import Estimate
from procgen_kit.experiment.experiment import RolloutSettings, Stop
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.results.measurements import (
    Measurement,
    Source,
    SourceKind,
    best_of_each_source,
)
from procgen_kit.results.run import DIAGNOSTICS, STEPS, VALUE, Floats, Run, empty_curve
from procgen_kit.runs.folder import RunFolder, steps_of
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.monitor import INTERRUPTED, Progress
from procgen_kit.runs.returns import training_returns_are_biased
from procgen_kit.runs.rollouts import ROLLOUT, Rollout
from procgen_kit.sweeps.stage_task import OUTCOME

_LEVEL_KEYS = {"num_levels", "start_level", "use_sequential_levels"}
# A rollout of this many episodes is preferred to tests and training, however many they had.
_ENOUGH_EPISODES = 50


class RunReader:
    """Reads the folder's files once. Raises `InputError` or `OSError` if one cannot be read."""

    def __init__(self, path: Path) -> None:
        self._folder = RunFolder(path)
        self.record = self._folder.record()
        experiment = Document(self.record["experiment"], str(path))
        self._env = experiment.section("config", "env_config").read_as(EnvConfig)
        self._stop = experiment.section("stop").read_as(Stop)
        self._rollout_settings = experiment.section("rollout").read_as(RolloutSettings)
        self._training_is_biased = training_returns_are_biased(experiment.section("config").data)
        self._config = experiment.section("config").data
        self._rows = read_metrics(path) if (path / "metrics.jsonl").exists() else []
        self._steps = self._rows[-1]["timesteps_total"] if self._rows else 0
        files = sorted(filter(ROLLOUT.claims, path.glob("rollouts/*.json")))
        self.rollouts = [Rollout.read(file) for file in files]

    def runs(self) -> list[Run]:
        """Return a `Run` for each of the agent's games."""
        return [self._with_measurements(self._run_on(game)) for game in self._env.games]

    @property
    def unused_rollouts(self) -> list[str]:
        """The reasons why some of the run's rollouts do not measure its result."""
        return list(dict.fromkeys(filter(None, map(self._why_unused, self.rollouts))))

    @property
    def acts_as_in_training(self) -> bool:
        """Whether the agent's own rollout, as under the judge, plays its last training policy."""
        settings = self._rollout_settings
        played = (Measurement.of_rollout(each).source for each in self.rollouts)
        if self.rollouts:  # Flags in `run.sh` can override the experiment's settings.
            return settings.checkpoint == "last" and all(s.acts_as_in_training for s in played)
        return settings == RolloutSettings()

    def _run_on(self, game: str) -> Run:
        several = len(self._env.games) > 1
        own = ("games", game) if several else ()
        train = self._training_curve(game, "episode_reward_mean")
        if not (len(train) or several):
            train = self._sweep_score(game)
        tests = self._curve("evaluation", "training_levels", *own, "episode_reward_mean")
        diagnostics = {key: self._curve("learner", key) for key in DIAGNOSTICS}
        diagnostics["episode_len_mean"] = self._training_curve(game, "episode_len_mean")
        stopped_by, unfinished = self._ending()
        return Run(
            self._folder.path,
            game,
            self._env.for_game(game).game,
            self.record["seed"],
            self._steps,
            train=tests if len(tests) else train,
            test=self._curve("evaluation", *own, "episode_reward_mean"),
            diagnostics={key: curve for key, curve in diagnostics.items() if len(curve)},
            stop=self._stop,
            stopped_by=stopped_by,
            unfinished=unfinished,
            failure=self._failure(),
            all_games=tuple(sorted(self._env.games)) if several else (),
            train_is_from_tests=len(tests) > 0,
            train_is_biased=self._training_is_biased and not len(tests),
        )

    def _training_curve(self, game: str, key: str) -> Floats:
        """Return a statistic of training's episodes, where short episodes do not bias it.

        Version 1 of the metrics averaged the latest episodes from the very first one. Its rows
        count once they have a balanced return, or else once every env must have ended an episode.
        """
        envs = self._setting("num_envs_per_env_runner") * max(1, self._setting("num_env_runners"))
        settled = envs * longest_episode(game)

        def is_unbiased(row: dict[str, Any]) -> bool:
            if "balanced_reward_mean" not in row:
                return bool(row["timesteps_total"] >= settled)
            return row.get("version", 1) > 1 or row["balanced_reward_mean"] is not None

        rows = list(filter(is_unbiased, self._rows))
        if len(self._env.games) > 1:
            return self._curve("games", game, key, rows=rows)
        if key == "episode_reward_mean":
            rows = [row | {key: row.get("balanced_reward_mean", row[key])} for row in rows]
        return self._curve(key, rows=rows)

    def _sweep_score(self, game: str) -> Floats:
        """A sweep plays the training levels to score a run that has too few episodes of its own."""
        path = self._folder.path / "outcome.json"
        if path.exists() and self._rows and not any("evaluation" in row for row in self._rows):
            outcome = OUTCOME.read(path)
            if outcome["score"] is not None and not outcome["leg"]["episodes"]:
                score_range = self._env.for_game(game).score_range
                mean = Estimate(outcome["score"], None).as_return(score_range).mean
                return np.array([[outcome["steps"], self._rows[-1]["time_total_s"], mean]])
        return empty_curve()

    def _setting(self, key: str) -> Any:
        return self._config.get(key, AlgorithmSettings.model_fields[key].default)

    def _failure(self) -> str | None:
        """Return why training failed, unless it did so before it could learn anything."""
        with suppress(InputError, OSError):
            progress = Progress.read(self._folder)
            # A run that diverges in its first batch has no metrics.
            if progress.phase == "failed" and (self._rows or progress.diverged):
                return str(progress.reason).partition("\n")[0]
        return None

    def _curve(self, *keys: str, rows: Iterable[dict[str, Any]] | None = None) -> Floats:
        """Return the curve of the metric at `keys`, from the rows that have it."""
        points = []
        for row in self._rows if rows is None else rows:
            value: Any = row
            for key in keys:
                value = (value or {}).get(key)
            if value is not None:
                points.append((row["timesteps_total"], row["time_total_s"], value))
        return np.array(points, float).reshape(-1, 3)

    def _ending(self) -> tuple[str | None, str | None]:
        """Return the limit that ended training, or else why the run is unfinished."""
        with suppress(InputError, OSError):
            progress = Progress.read(self._folder)
            if progress.phase == "failed":
                return None, "it failed"
            if progress.phase != "stopped":
                return None, "it is still training, or was killed"
            if progress.reason == INTERRUPTED:
                return None, "it was interrupted"
            return progress.reason, None
        limit = self._limit_reached()
        return limit, None if limit else "it did not reach a limit in its `stop`"

    def _limit_reached(self) -> str | None:
        """Work out from the metrics which limit ended a run that has no `progress.json`."""
        if not self._rows:
            return None
        stop, last = self._stop, self._rows[-1]
        before = self._rows[-2] if len(self._rows) > 1 else {}
        for key in ("timesteps_total", "training_iteration", "time_total_s"):
            if (limit := getattr(stop, key)) and key in last:
                batch = last[key] - before.get(key, 0)
                batches = 2 if key == "time_total_s" else 1  # Training leaves time to save.
                if last[key] + batches * batch > limit:
                    return key
        mean, target = last.get("balanced_reward_mean"), stop.episode_reward_mean
        if mean is not None and target is not None and mean >= target:
            return "episode_reward_mean"
        return None

    def _why_unused(self, rollout: Rollout) -> str | None:
        played, trained = rollout.game, rollout.trained_on
        if rollout.finished <= self.record["started"] or not self._is_final(rollout):
            return "it did not play the run's last checkpoint"
        if rollout.is_cut_short:
            return "it was cut short"
        if played.model_dump(exclude=_LEVEL_KEYS) != trained.model_dump(exclude=_LEVEL_KEYS):
            return "its game, mode or game options differ from training's"
        if not (_on_all_levels(played) or rollout.on_training_levels):
            return "it played neither all levels nor the training levels"
        return None

    def _is_final(self, rollout: Rollout) -> bool:
        """Return whether the rollout played the checkpoint that the experiment ends up with."""
        saved = [steps_of(each) for each in self._folder.checkpoints()[-1:]]
        if rollout.trained_steps >= min([self._steps, *saved]):
            return True
        if self._rollout_settings.checkpoint != "best":
            return False
        # The best checkpoint is known only once training ends. A resumed run's end is not stored.
        seconds = 0 if self.record["started_from"] else self._rows[-1]["time_total_s"]
        return bool(rollout.finished >= self.record["started"] + seconds)

    def _with_measurements(self, run: Run) -> Run:
        tests = _last_point(run.test, SourceKind.TESTS)
        training = _last_point(run.train, SourceKind.TRAINING)
        other_episodes = 0
        if tests or training:
            key = "evaluation_duration" if tests else "metrics_num_episodes_for_smoothing"
            other_episodes = self._setting(key)
        best = self._rollout_settings.checkpoint == "best"
        on_test: list[Measurement] = []
        on_train: list[Measurement] = []
        for rollout in self.rollouts:
            if rollout.game.env_name == run.game and not self._why_unused(rollout):
                too_few = len(rollout.returns) < min(_ENOUGH_EPISODES, other_episodes)
                measured = Measurement.of_rollout(rollout, best)._replace(too_few_episodes=too_few)
                if not rollout.on_training_levels:
                    on_test.append(measured)
                elif not rollout.game.use_sequential_levels:
                    on_train.append(measured)
        finals = [*on_test, *tests, *training]
        gaps = [*_rollout_pairs(on_train, on_test), *_test_pairs(run)]
        for each in on_test:
            gaps += pair_with_training(run, each, SourceKind.TRAINING_AND_ROLLOUT)
        return replace(run, finals=best_of_each_source(finals), gaps=best_of_each_source(gaps))


def pair_with_training(run: Run, test: Measurement, kind: SourceKind) -> list[Measurement]:
    """Pair `test` with the last training return, if that measures the same policy."""
    if not (_training_is_like_a_test(run) and len(run.train) and test.source.acts_as_in_training):
        return []
    if not run.train[-1, STEPS] == run.steps <= test.steps:
        return []
    return [test.paired_with(float(run.train[-1, VALUE]), kind)]


def _training_is_like_a_test(run: Run) -> bool:
    """With sequential levels a training episode spans many levels, while a test's has one."""
    return not (run.train_is_biased or run.settings.use_sequential_levels)


def _rollout_pairs(
    on_train: list[Measurement], on_test: list[Measurement]
) -> Iterator[Measurement]:
    for test in on_test:
        same = (each for each in on_train if (each.source, each.steps) == (test.source, test.steps))
        for train in best_of_each_source(same):
            yield test.paired_with(train.mean, SourceKind.ROLLOUT_PAIR)


def _test_pairs(run: Run) -> Iterator[Measurement]:
    """Pair the last test with the training return at the same step."""
    if _training_is_like_a_test(run):
        for test in _last_point(run.test, SourceKind.TESTS):
            for value in run.train[run.train[:, STEPS] == test.steps, VALUE][-1:]:
                yield test.paired_with(float(value), SourceKind.TRAINING_AND_TEST)


def _last_point(curve: Floats, kind: SourceKind) -> list[Measurement]:
    return [Measurement(Source(kind), (float(p[VALUE]),), int(p[STEPS])) for p in curve[-1:]]


def _on_all_levels(game: GameSettings) -> bool:
    return not any(getattr(game, key) for key in _LEVEL_KEYS)
