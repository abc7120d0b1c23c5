"""One env runner: games, their wrappers and a copy of the policy, which acts on a CPU."""

import copy
import dataclasses
import traceback
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from evaluator.games.interface import BudgetSpent, Episode
from procgen_kit.learning.hardware import prepare_process
from procgen_kit.learning.network import Columns
from procgen_kit.learning.randomness import Stream, seed_all, seeds
from procgen_kit.plugins.blame import blame
from procgen_kit.plugins.catalogue import Catalogue
from procgen_kit.rllib.config import playing_policy
from procgen_kit.rllib.job import Job
from procgen_kit.runs.logs import redirect
from procgen_kit.sampling.building import (
    EnvPlan,
    WrapperStates,
    load_wrapper_states,
    training_env,
    wrapper_states,
)
from procgen_kit.sampling.sampler import Sampler
from procgen_kit.sampling.sources import game_source


class Piece(NamedTuple):
    columns: Columns | None
    """Arrays of [t, n, ...], or None if the steps have run out."""
    steps: int
    episodes: list[Episode]


class Runner:
    def __init__(self, job: Job, index: int, threads: int) -> None:
        self._job, self._index, self._threads = job, index, threads
        if job.own_process:
            redirect(job.run.output_log, job.run.errors_log)
            prepare_process(threads)

    def call(self, method: str, *arguments: Any) -> Any:
        """For another process, which could not tell where in a plugin an error arose."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            return Failure(blame(error, self._job.submission))

    def start(self, steps_done: int, step_limit: float, states: WrapperStates) -> None:
        job, settings = self._job, self._job.experiment.config
        own = seeds(job.seed, Stream.RUNNERS, steps_done).spawn(self._index + 1)[-1]
        levels, actions = own.spawn(2)
        if job.own_process:
            seed_all(actions)
        envs, catalogue = settings.num_envs_per_env_runner, Catalogue(job.submission)
        self._source = game_source(levels, step_limit, envs, self._threads)
        self._env = training_env(
            EnvPlan.of(job.experiment, catalogue), settings, self._source, envs
        )
        if states:
            load_wrapper_states(self._env, states, self._index)
        if (
            job.gpus and settings.precision != "fp32"
        ):  # The experiment's precision is meant for the GPU.
            settings = settings.model_copy(update={"precision": "auto"})
        experiment = dataclasses.replace(job.experiment, config=settings)
        self._policy = playing_policy(experiment, catalogue, self._env, gpus=0)
        self._policy.runner = self._index  # For one that explores differently in each.
        self._sampler = Sampler(self._env, self._policy.act, lambda done: None)

    def load(self, weights: Any, now: float) -> None:
        self._policy.set_weights(copy.deepcopy(weights))  # Ray's arrays are read-only.
        self._policy.now = now

    def play(self, length: int) -> Piece:
        before = self._source.steps
        try:
            columns = self._sampler.play(length)
        except BudgetSpent:
            columns = None
        first_slot = self._index * self._env.num_envs
        episodes = [
            dataclasses.replace(each, slot=first_slot + each.slot)
            for each in self._source.take_episodes()
        ]
        return Piece(columns, self._source.steps - before, episodes)

    def finish(self) -> tuple[NDArray[np.float32], WrapperStates]:
        """The values that bootstrap the batch, and what a checkpoint needs."""
        return self._sampler.values_now(), wrapper_states(self._env)

    def close(self) -> None:
        self._source.close()
