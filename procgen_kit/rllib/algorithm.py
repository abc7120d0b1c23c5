"""The mixin on every algorithm: it holds the games, the budget, the stop signal and checkpoints.

Tune tests its limits only between iterations, leaves start-up out of its clock, saves nothing on
Ctrl-C, and pickles. So all of that is done here, and Tune's own state is disposable.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.tune import PlacementGroupFactory

from evaluator.documents.errors import Failure
from evaluator.games.interface import BudgetSpent
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.hardware import prepare_process
from procgen_kit.learning.randomness import (
    Stream,
    generator_states,
    load_generator_states,
    seed_all,
    seeds,
)
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.plugins.scan import Kind
from procgen_kit.rllib.config import rllib_config
from procgen_kit.rllib.job import Job
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.checkpoints import Checkpoint
from procgen_kit.runs.logs import redirect
from procgen_kit.runs.progress import reporting_failure
from procgen_kit.runs.pulse import Pulse, Stopped
from procgen_kit.runs.recorder import Recorder
from procgen_kit.runs.tally import Tally, summarise
from procgen_kit.runs.tracking import Tracker
from procgen_kit.sampling.building import (
    EnvPlan,
    WrapperStates,
    describe_path,
    load_wrapper_states,
    training_env,
    wrapper_states,
)
from procgen_kit.sampling.sources import game_source
from procgen_kit.sampling.unseen import play_unseen_levels


class KitAlgorithm(Algorithm):
    """Put it first among a class's bases, before one of RLlib's own algorithms."""

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """The keys that the experiment's `config` may have."""

    def __init__(self, config: dict[str, Any], **tune_arguments: Any) -> None:
        self.job: Job = config["job"]
        self.settings: Any = self.job.experiment.config
        if self.job.own_process:
            redirect(self.job.run.output_log, self.job.run.errors_log)
        with reporting_failure(self.job.run, self.job.submission):
            prepare_process(self.job.cpus)
            seed_all(seeds(self.job.seed, Stream.LEARNING))
            self._catalogue = Catalogue(self.job.submission)
            saved = Checkpoint.open(self.job.checkpoint).state() if self.job.checkpoint else None
            self._open_games(saved["tally"] if saved else {})
            sized = self.settings.model_copy(
                update={"rollout_fragment_length": self.fragment_length}
            )
            experiment = dataclasses.replace(self.job.experiment, config=sized)
            config = rllib_config(type(self), experiment, self._catalogue, self.env, self.job.gpus)
            super().__init__(config, **tune_arguments)
            name = self.settings.callbacks
            self.hooks = (self._catalogue.load(Kind.CALLBACKS, name) if name else Callbacks)(self)
            if saved:
                self.load_state_dict(saved)
            self._recorder = Recorder(self.job.run, self.job.experiment, self.tally, self.hooks)
            run, tracking = self.job.run, self.job.experiment.wandb
            self._tracker = tracking and Tracker(run, self.job.experiment, tracking, self._source)
            self._pulse = Pulse(self.job.run, self.job.experiment.stop, self.tally, self._source)
            print(f"Sampling: {describe_path(self.env, self.settings)}")
            print(f"Network: {self.get_policy().describe()}")

    @classmethod
    def configure(cls, config: Any) -> Any:
        """Finish RLlib's `AlgorithmConfig`, which holds the spaces, the model and `settings`."""
        return config

    @classmethod
    def notes(cls, experiment: Experiment, catalogue: Catalogue) -> list[str]:
        """What to tell the user before training."""
        return []

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
        job = config["job"]
        runners = [{"CPU": 1}] * job.spare_cpus
        return PlacementGroupFactory([{"CPU": job.cpus, "GPU": job.gpus}, *runners])

    def step(self) -> dict[str, Any]:
        """One batch, its row of metrics, and a checkpoint if one is due."""
        with reporting_failure(self.job.run, self.job.submission):
            steps_before, seconds_before = self.tally.steps, self.tally.seconds
            reason, sections = self._train_one_batch()
            row: dict[str, Any] = {}
            if self.tally.steps > steps_before:
                self._batch_steps = self.tally.steps - steps_before
                seconds = self.tally.seconds - seconds_before
                row = self._recorder.write_row(self._batch_steps, seconds, sections)
                if self._tracker:
                    self._tracker.log(row)
            reason = reason or self._pulse.reason_to_stop(self._batch_steps)
            if reason or self._recorder.checkpoint_due:
                self._pulse.allow_for_saving(self._recorder.write_checkpoint(self.state_dict))
            if reason:
                self._close_logs()
                self._pulse.report("stopped", reason=reason)
            return row | {"done": reason is not None}

    def cleanup(self) -> None:
        super().cleanup()
        self._close_logs()
        self._source.close()

    def beat(self, phase: str, done: float) -> None:
        """Call often from long work: it moves the progress bar, and is where training can stop."""
        self._recorder.episodes_ended(self._source.take_episodes())
        self._pulse.beat(phase, done)

    def before_learning(self, batch: Mapping[str, Any]) -> None:
        """Show `batch` to the callbacks."""
        self._recorder.batch_sampled(batch)

    def state_dict(self) -> dict[str, Any]:
        """All that a checkpoint holds. Extend it, and `load_state_dict`, to save more."""
        return {
            "policy": self.get_policy().state_dict(),
            "wrappers": self._wrapper_states(),
            "callbacks": {self.settings.callbacks: self.hooks.state_dict()},
            "tally": self.tally.state_dict(),
            "generators": generator_states(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.get_policy().load_state_dict(state["policy"])
        if self.settings.callbacks in state["callbacks"]:
            self.hooks.load_state_dict(state["callbacks"][self.settings.callbacks])
        self._load_wrapper_states(state["wrappers"])
        if self.job.same_run:  # A new run keeps its own seed.
            load_generator_states(state["generators"])

    def _close_logs(self) -> None:
        self._recorder.close()
        if self._tracker:
            self._tracker.close()
            self._tracker = None

    def _wrapper_states(self) -> WrapperStates:
        return wrapper_states(self.env)

    def _load_wrapper_states(self, states: WrapperStates) -> None:
        load_wrapper_states(self.env, states)

    def _open_games(self, counters: dict[str, Any]) -> None:
        settings, job = self.settings, self.job
        if not job.same_run:  # It may be on another game.
            counters = counters | {"recent": ()}
        steps, envs = counters.get("steps", 0), settings.num_envs
        left = (job.experiment.stop.timesteps_total or math.inf) - steps
        # Seeded by the step too, or each resume would replay the run's first levels.
        self._source = game_source(seeds(job.seed, Stream.LEVELS, steps), left, envs, job.cpus)
        self.tally = Tally(
            self._source, job.started, settings.metrics_num_episodes_for_smoothing, counters
        )
        self._plan = EnvPlan.of(job.experiment, self._catalogue)
        here = 1 if settings.num_env_runners else envs  # With runners, only for its spaces.
        self.env = training_env(self._plan, settings, self._source, here)
        self.fragment_length = settings.rollout_fragment_length
        if steps + left < settings.batch_size:  # Batches are whole, if the limit has room for one.
            self.fragment_length = max(1, int(left // (envs * settings.fragments)))
        self._batch_steps = self.fragment_length * envs * settings.fragments

    def _train_one_batch(self) -> tuple[str | None, dict[str, Any]]:
        """Why it was cut short, if it was, and its sections of the row."""
        if reason := self._pulse.reason_to_stop(self._batch_steps):
            return reason, {}
        self._pulse.begin_batch()
        by_steps = self.settings.schedule_by == "steps"
        self.get_policy().now = self.tally.steps if by_steps else self.tally.seconds
        sections: dict[str, Any] = {}
        try:
            learnt = super().step()["info"]["learner"]["default_policy"]["learner_stats"]
            sections["learner"] = {name: float(value) for name, value in learnt.items()}
            self._check_finite(sections["learner"])
            every = self.settings.evaluation_interval
            if every and (self.tally.iteration + 1) % every == 0:
                sections["evaluation"] = self._test()
        except Stopped as stopped:
            self._check_finite({})
            return stopped.reason, sections
        except BudgetSpent:
            return "timesteps_total", sections
        return None, sections

    def _test(self) -> dict[str, Any]:
        episodes = play_unseen_levels(
            self._plan,
            self.settings,
            self._wrapper_states(),
            self.get_policy().act,
            seeds(self.job.seed, Stream.TESTS, self.tally.steps),
            lambda done: self.beat("testing", done),
        )
        return summarise(episodes, self.settings.env_config.score_range)

    def _check_finite(self, statistics: dict[str, float]) -> None:
        bad = [
            name
            for name, value in statistics.items()
            if "loss" in name and not math.isfinite(value)
        ]
        if not self.get_policy().is_finite():
            bad.append("the weights")
        if bad:
            raise Failure(
                f"NaN or infinity in {', '.join(bad)} at step {self.tally.steps:,}. "
                "Try a lower lr or `precision: fp32`, and check what your wrappers return."
            )

    def _setup_logdir(self) -> None:
        self._logdir = str(self.job.run.path)  # Or RLlib would make a folder in ~/ray_results.
