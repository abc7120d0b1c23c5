"""A run's training envs: their engine, wrappers, level samplers and env runners."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from procgen_kit.experiment.listed import load_listed
from procgen_kit.learning.columns import Columns
from procgen_kit.learning.execution.hardware import Threads
from procgen_kit.learning.seeds import Stream, seed_sequence, wrapper_seeds
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.rllib.policy_attributes import PolicySaver
from procgen_kit.runs.monitor import Counters, Progress
from procgen_kit.runs.spec import RunSpec
from procgen_kit.sampling.games import game_source
from procgen_kit.sampling.levels import RunLevelSamplers
from procgen_kit.sampling.make_env import EnvFactory, make_training_env, make_wrapper_saver
from procgen_kit.sampling.sampler import Sampler
from procgen_kit.sampling.trajectories import transformed_rewards
from procgen_kit.sampling.wrapper_state import (
    WrapperStates,
    load_wrapper_states,
    states_for_games,
    without_empty_attributes,
)
from procgen_kit.training.env_runners import EnvRunnerGroup


class TrainingEnvs:
    def __init__(self, spec: RunSpec, saved: dict[str, Any], threads: Threads) -> None:
        """`saved` is the state of the checkpoint that the run continues from, or else empty."""
        self._spec = replace(spec, threads=threads.network)
        settings = spec.experiment.config
        saved_counters = saved.get("tally", {})
        if not spec.same_run:  # `--restore` may change the game, so drop the latest return.
            saved_counters = saved_counters | {"balanced_return": None}
        steps = saved_counters.get("steps", 0)
        steps_left = (spec.experiment.stop.timesteps_total or math.inf) - steps

        # The seed depends on the step, or each resume would replay the run's first levels.
        levels = seed_sequence(spec.seed, Stream.LEVELS, steps)
        self.level_samplers = self._make_level_samplers(saved, steps)
        choose = self.level_samplers.choose_level if self.level_samplers else None
        self.source = game_source(
            levels,
            steps_left,
            settings.num_envs,
            threads.engine,
            choose,
            settings.overlap_sampling,
        )
        self.counters = Counters(self.source, spec.started, settings, saved_counters)
        # The watchdog needs the elapsed time even if a wrapper hangs before the first step.
        Progress(steps=steps, seconds=self.counters.seconds).write(spec.run)

        self.factory = EnvFactory.of(spec.experiment, spec.registry)
        # With env runners, this process needs just one env, to read the spaces from.
        count = 1 if settings.num_env_runners else settings.num_envs
        self.env = make_training_env(
            self.factory, settings, self.source, count, wrapper_seeds(levels)
        )
        self._wrapper_saver = make_wrapper_saver(self.env, self.factory, settings.env_config)
        self._transforms = load_listed(
            settings.reward_transforms, PluginKind.REWARD_TRANSFORM, spec.registry
        )
        self._runners: EnvRunnerGroup | None = None

        self.fragment_length = settings.rollout_fragment_length
        self.first_batch_steps = settings.batch_size
        if steps + steps_left < settings.batch_size:  # A limit below one batch gets a short batch.
            fragments = settings.num_envs * settings.fragments
            self.fragment_length = max(1, int(steps_left // fragments))
            whole_rounds = max(1, int(steps_left // settings.num_envs)) * settings.num_envs
            self.first_batch_steps = min(self.fragment_length * fragments, whole_rounds)

    def connect(
        self,
        policy: Any,
        saver: PolicySaver,
        heartbeat: Callable[[str, float], None],
        each_model_option: bool,
    ) -> None:
        """Give the envs their policy, which could not be built before their spaces were known."""
        self._policy, self._heartbeat = policy, heartbeat
        if self._spec.experiment.config.num_env_runners:
            self._runners = EnvRunnerGroup(
                self._spec,
                policy,
                saver,
                self.source,
                self.counters.steps,
                heartbeat,
                each_model_option,
            )

    def sample_fragment(self) -> Columns:
        """Sample [T, N, ...] arrays, and transform their rewards."""
        columns = (self._runners or self._sampler).sample(self.fragment_length)
        for transform in self._transforms:
            columns["rewards"] = transformed_rewards(columns, transform)
        if self.level_samplers:
            self.level_samplers.add_batch(columns)
        return columns

    def wrapper_states(self) -> WrapperStates:
        states = self._runners.wrapper_states if self._runners else self._wrapper_saver.states()
        return without_empty_attributes(states)

    def load_wrapper_states(self, saved: WrapperStates) -> None:
        states = states_for_games(saved, self._spec.experiment.config.env_config.games)
        if self._runners:
            self._runners.wrapper_states = states
        else:
            load_wrapper_states(self.env, states, training=True)

    def close(self) -> None:
        if self._runners:
            self._runners.close()
        self.source.close()

    @cached_property
    def _sampler(self) -> Sampler:
        """Created on first use, so that wrappers load their saved state before they are reset."""
        return Sampler(
            self.env, self.source, self._policy.act, partial(self._heartbeat, "sampling")
        )

    def _make_level_samplers(self, saved: dict[str, Any], steps: int) -> RunLevelSamplers | None:
        """Their state is loaded here, because they choose the envs' first levels too."""
        spec, settings = self._spec, self._spec.experiment.config
        if not settings.level_sampler:
            return None
        (make,) = load_listed([settings.level_sampler], PluginKind.LEVEL_SAMPLER, spec.registry)
        seeds = np.random.default_rng(seed_sequence(spec.seed, Stream.LEVEL_SAMPLER, steps))
        samplers = RunLevelSamplers(make, settings, seeds, lambda: self._policy.now)
        if saved:
            samplers.load_state_dict(saved.get("level_sampler"))
        return samplers
