"""The base of every algorithm: it owns the envs, the limits, the metrics and the checkpoints.

Steps come from the kit's sampler. RLlib's own sampler loops over envs in Python, and steps ahead
of the batches that it returns, so it cannot keep to an exact step limit.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar
from unittest import mock

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env import env_runner_group

from evaluator.documents.errors import Failure
from evaluator.games.interface import BudgetSpent
from evaluator.limits.capacity import count_cpus
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.listed import load_listed
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.learning.execution.gpu_check import choose_gpu_share
from procgen_kit.learning.execution.hardware import (
    Threads,
    choose_threads,
    prepare_process,
)
from procgen_kit.learning.network import Columns
from procgen_kit.learning.seeds import (
    Stream,
    generator_states,
    load_generator_states,
    seed_all,
    seed_sequence,
    wrapper_seeds,
)
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.rllib.config import rllib_config
from procgen_kit.rllib.env_runners import EnvRunnerGroup
from procgen_kit.rllib.plugin_notes import PluginNotes
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.checkpoints import Checkpoint, passes_each_model_option, schedule_time
from procgen_kit.runs.monitor import (
    INTERRUPTED,
    NOT_FINITE,
    Counters,
    Progress,
    StopMonitor,
    Stopped,
)
from procgen_kit.runs.recorder import Recorder, WandbLogger
from procgen_kit.runs.returns import summarise_episodes, training_returns_are_biased
from procgen_kit.runs.spec import RunSpec
from procgen_kit.sampling.episodes import play_test_episodes, unseen_levels
from procgen_kit.sampling.games import game_source
from procgen_kit.sampling.levels import RunLevelSamplers
from procgen_kit.sampling.make_env import EnvFactory, describe_path, make_training_env
from procgen_kit.sampling.sampler import Sampler
from procgen_kit.sampling.trajectories import transformed_rewards
from procgen_kit.sampling.wrapper_state import (
    WrapperStates,
    load_wrapper_states,
    states_for_games,
    wrapper_states,
)


class KitAlgorithm(Algorithm):
    """Trains one run. To combine it with an RLlib algorithm, list this class as the first base."""

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """The keys that the experiment's `config` may have."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.settings: Any = spec.experiment.config
        self._gpus = choose_gpu_share(self.settings)
        self._threads = choose_threads(self.settings, count_cpus())
        if spec.threads:
            self._threads = Threads(spec.threads, spec.threads)
        prepare_process(self._threads.network)
        # The statistics take the games' runs as independent, so they must not share their weights.
        games = zlib.crc32(self.settings.env_config.games_label.encode())
        seed_all(seed_sequence(spec.seed, Stream.LEARNING, games))
        saved = spec.checkpoint.state() if spec.checkpoint else {}
        self._make_envs(saved)
        sized = self.settings.model_copy(update={"rollout_fragment_length": self.fragment_length})
        experiment = dataclasses.replace(spec.experiment, config=sized)
        pretrained = {}
        if spec.weights_from and not saved:
            pretrained = Checkpoint.open(spec.weights_from).state()
        weights = saved or pretrained
        self._each_model_option = not weights or passes_each_model_option(weights)
        config = rllib_config(
            type(self), experiment, spec.registry, self.env, self._gpus, self._each_model_option
        )
        # Mock Ray, or RLlib would start it to put its config in the object store, with no workers.
        with mock.patch.object(env_runner_group, "ray"):
            super().__init__(config)
        name = self.settings.callbacks
        self.hooks = (spec.registry.load(PluginKind.CALLBACKS, name) if name else Callbacks)(self)
        if saved:
            self.get_policy().now = schedule_time(saved, self.settings)
            self.load_state_dict(saved)
        elif pretrained:
            self.get_policy().load_weights(pretrained["policy"]["model"])
        self._recorder = Recorder(spec.run, spec.experiment, self.counters, self.hooks)
        wandb = spec.experiment.wandb
        self._wandb = wandb and WandbLogger(spec.run, spec.experiment, wandb, self._source)
        self._stop_monitor = StopMonitor(
            spec.run, spec.experiment.stop, self.counters, self._source
        )
        print(f"Sampling: {describe_path(self.env, self.settings)}")
        print(f"Network: {self.get_policy().describe()}")
        self._plugin_notes = PluginNotes(self)

    @classmethod
    def configure(cls, config: Any) -> Any:
        """Complete RLlib's `AlgorithmConfig`, which has the spaces, the model and `settings`."""
        return config

    @classmethod
    def notes(cls, experiment: Experiment, registry: PluginRegistry) -> list[str]:
        """Warnings to print before training."""
        return []

    def setup(self, config: Any) -> None:
        super().setup(config)
        listed = self.settings.reward_transforms
        self._transforms = load_listed(listed, PluginKind.REWARD_TRANSFORM, self.spec.registry)
        self._runners = None
        if self.settings.num_env_runners:
            spec = dataclasses.replace(self.spec, threads=self._threads.network)
            self._runners = EnvRunnerGroup(
                spec,
                self.get_policy(),
                self._source,
                self.counters.steps,
                self.heartbeat,
                self._each_model_option,
            )

    def step(self) -> dict[str, Any]:
        """Train on one batch, log its metrics, and save a checkpoint if one is due."""
        steps_before = self.counters.steps
        seconds_before = self.counters.seconds
        reason, sections = self._train_one_batch()
        row: dict[str, Any] = {}
        if self.counters.steps > steps_before:
            self._batch_steps = self.counters.steps - steps_before
            seconds = self.counters.seconds - seconds_before
            row = self._recorder.write_row(self._batch_steps, seconds, sections)
            if self._wandb:
                self._wandb.log(row)
            self._plugin_notes.after_batch(row)
        elif not reason:
            raise Failure(
                "a whole batch took no step of the game, so training would never end. Each "
                "wrapper's step() must call its env's step()."
            )
        reason = reason or self._stop_monitor.reason_to_stop(self._batch_steps)
        if reason or self._recorder.checkpoint_due:
            self._stop_monitor.note_save_time(self._recorder.write_checkpoint(self.state_dict))
        if reason:
            if reason != INTERRUPTED:
                self._plugin_notes.after_training()
            self._stop_monitor.report("stopped", reason=reason)
            self._close_logs()
        return row | {"done": reason is not None}

    def cleanup(self) -> None:
        if self._runners:
            self._runners.close()
        super().cleanup()
        self._close_logs()
        self._source.close()

    def sample_fragment(self) -> Columns:
        """Sample [T, N, ...] arrays and transform the rewards. The next call overwrites them."""
        columns = (self._runners or self._sampler).sample(self.fragment_length)
        for transform in self._transforms:
            columns["rewards"] = transformed_rewards(columns, transform)
        if self.level_samplers:
            self.level_samplers.add_batch(columns)
        return columns

    def heartbeat(self, phase: str, done: float) -> None:
        """Call often during long work. Reports progress, and raises `Stopped` at a limit."""
        self._recorder.add_episodes(self._source.take_episodes())
        self._stop_monitor.heartbeat(phase, done)

    def before_learning(self, batch: Mapping[str, Any]) -> None:
        """Pass `batch` to the callbacks' `on_batch`."""
        self._recorder.add_batch(batch)

    def state_dict(self) -> dict[str, Any]:
        """The contents of a checkpoint. To save more, extend this and `load_state_dict`."""
        return {
            "policy": self.get_policy().state_dict(),
            "wrappers": self._wrapper_states(),
            "callbacks": {self.settings.callbacks: self.hooks.state_dict()},
            "level_sampler": self.level_samplers and self.level_samplers.state_dict(),
            "tally": self.counters.state_dict(),  # The key is part of the checkpoint format.
            "generators": generator_states(),
            "budget_used": self._stop_monitor.budget_used(self.spec.budget_share),
            "each_model_option": self._each_model_option,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.get_policy().load_state_dict(state["policy"])
        if self.settings.callbacks in state["callbacks"]:
            self.hooks.load_state_dict(state["callbacks"][self.settings.callbacks])
        wrappers = states_for_games(state["wrappers"], self.settings.env_config.games)
        if self._runners:
            self._runners.wrapper_states = wrappers
        else:
            load_wrapper_states(self.env, wrappers)
        if self.spec.same_run:  # `--restore` starts a new run, which keeps its own seed.
            load_generator_states(state["generators"])
        elif state["policy"].get("optimizers") == []:
            print("Note: the checkpoint has no optimiser state, so any optimiser starts fresh.")

    @functools.cached_property
    def _sampler(self) -> Sampler:
        """Created on first use, so that wrappers load their saved state before they are reset."""
        on_progress = functools.partial(self.heartbeat, "sampling")
        return Sampler(self.env, self._source, self.get_policy().act, on_progress)

    def _close_logs(self) -> None:
        self._recorder.close()
        if self._wandb:
            self._wandb.close()
            self._wandb = None

    def _wrapper_states(self) -> WrapperStates:
        return self._runners.wrapper_states if self._runners else wrapper_states(self.env)

    def _make_envs(self, saved: dict[str, Any]) -> None:
        settings, spec, saved_counters = self.settings, self.spec, saved.get("tally", {})
        if not spec.same_run:  # `--restore` may change the game, so drop the latest return.
            saved_counters = saved_counters | {"balanced_return": None}
        steps = saved_counters.get("steps", 0)
        left = (spec.experiment.stop.timesteps_total or math.inf) - steps
        # The seed depends on the step, or each resume would replay the run's first levels.
        levels = seed_sequence(spec.seed, Stream.LEVELS, steps)
        self.level_samplers = self._make_level_samplers(saved, steps)
        choose = self.level_samplers.choose_level if self.level_samplers else None
        self._source = game_source(levels, left, settings.num_envs, self._threads.engine, choose)
        self.counters = Counters(self._source, spec.started, settings, saved_counters)
        # training/watchdog.py needs the elapsed time even if a wrapper hangs before the first step.
        Progress(steps=steps, seconds=self.counters.seconds).write(spec.run)
        self._env_factory = EnvFactory.of(spec.experiment, spec.registry)
        # With env runners, this process needs just one env, to read the spaces from.
        local_envs = 1 if settings.num_env_runners else settings.num_envs
        self.env = make_training_env(
            self._env_factory, settings, self._source, local_envs, wrapper_seeds(levels)
        )
        fragments = settings.num_envs * settings.fragments
        self.fragment_length = settings.rollout_fragment_length
        self._batch_steps = settings.batch_size
        if steps + left < settings.batch_size:  # A limit below one batch gets one short batch.
            self.fragment_length = max(1, int(left // fragments))
            whole_rounds = max(1, int(left // settings.num_envs)) * settings.num_envs
            self._batch_steps = min(self.fragment_length * fragments, whole_rounds)

    def _make_level_samplers(self, saved: dict[str, Any], steps: int) -> RunLevelSamplers | None:
        """Their state is loaded here, because they choose the envs' first levels too."""
        if not (entry := self.settings.level_sampler):
            return None
        (make,) = load_listed([entry], PluginKind.LEVEL_SAMPLER, self.spec.registry)
        seeds = np.random.default_rng(seed_sequence(self.spec.seed, Stream.LEVEL_SAMPLER, steps))
        samplers = RunLevelSamplers(make, self.settings, seeds)
        if saved:
            samplers.load_state_dict(saved.get("level_sampler"))
        return samplers

    def _train_one_batch(self) -> tuple[str | None, dict[str, Any]]:
        """Return the reason to stop (or None), and the `learner` and `evaluation` metrics."""
        if reason := self._stop_monitor.reason_to_stop(self._batch_steps):
            return reason, {}
        self._stop_monitor.begin_batch()
        self.get_policy().now = self._schedule_time()
        sections: dict[str, Any] = {}
        steps_before = self.counters.steps
        try:
            stats = super().step()["info"]["learner"]["default_policy"]["learner_stats"]
            sections["learner"] = {name: float(value) for name, value in stats.items()}
            self._check_finite(sections["learner"])
            if self._test_is_due(steps_before):
                sections["evaluation"] = self._test()
        except Stopped as stopped:
            self._check_finite({})
            return stopped.reason, sections
        except BudgetSpent:
            return "timesteps_total", sections
        return None, sections

    def _schedule_time(self) -> float:
        if self.settings.schedule_by == "budget":
            return self._stop_monitor.budget_used(self.spec.budget_share)
        by_steps = self.settings.schedule_by == "steps"
        return self.counters.steps if by_steps else self.counters.seconds

    def _test_is_due(self, steps_before: int) -> bool:
        """Tests come at the experiment's intervals, and after the last batch within its limits."""
        batches, steps = self.settings.evaluation_interval, self.settings.evaluation_interval_steps
        iteration = self.counters.iteration + 1
        if batches and iteration % batches == 0:
            return True
        if steps and self.counters.steps // steps > steps_before // steps:
            return True
        out_of_steps = self.counters.steps - steps_before > self._source.budget().steps
        is_last = out_of_steps or iteration == self.spec.experiment.stop.training_iteration
        return is_last and bool(batches or steps)

    def _test(self) -> dict[str, Any]:
        config, policy = self.settings.env_config, self.get_policy()
        policy.exploring = False
        try:
            metrics = self._test_on(unseen_levels(config))
            if training_returns_are_biased(dict(self.settings)):
                metrics["training_levels"] = self._test_on(config)
        finally:
            policy.exploring = True
        return metrics

    def _test_on(self, config: EnvConfig) -> dict[str, Any]:
        episodes = {
            game: play_test_episodes(
                self._env_factory,
                config.for_game(game),
                self._wrapper_states(),
                self.get_policy().act,
                self.settings.evaluation_duration,
                seed_sequence(self.spec.seed, Stream.TESTS, self.counters.steps),
                lambda done: self.heartbeat("testing", done),
            )
            for game in config.games
        }
        return summarise_episodes(episodes, config)

    def _check_finite(self, stats: dict[str, float]) -> None:
        bad = [name for name, value in stats.items() if "loss" in name and not math.isfinite(value)]
        if not self.get_policy().is_finite():
            bad.append("the weights")
        if bad:
            raise Failure(
                f"{NOT_FINITE} in {', '.join(bad)} at step {self.counters.steps:,}. "
                "Try a lower lr or `precision: fp32`, and check what your wrappers return."
            )

    def _setup_logdir(self) -> None:
        self._logdir = str(self.spec.run.path)  # Otherwise RLlib makes a folder in ~/ray_results.
