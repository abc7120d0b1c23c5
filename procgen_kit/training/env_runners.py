"""Sample a batch from several env runners, each with its own envs and a CPU copy of the policy."""

import copy
import dataclasses
import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import tree
from numpy.typing import NDArray

from evaluator.documents.errors import Failure
from evaluator.games.interface import BudgetSpent, Episode, GameSource
from procgen_kit.learning.columns import Columns, count_rows, select_rows
from procgen_kit.learning.execution.hardware import prepare_process
from procgen_kit.learning.seeds import Stream, seed_all, seed_sequence, wrapper_seeds
from procgen_kit.notes import record_notes_in
from procgen_kit.plugins.descriptions import is_same, transient_names
from procgen_kit.plugins.scan import located_failure
from procgen_kit.plugins.source import defines
from procgen_kit.rllib.config import build_policy
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.rllib.policy_attributes import (
    SET_BY_KIT,
    PolicyAttributes,
    PolicySaver,
    restore_policy_attributes,
)
from procgen_kit.runs.spec import RunSpec
from procgen_kit.sampling.games import game_source
from procgen_kit.sampling.make_env import EnvFactory, make_training_env, make_wrapper_saver
from procgen_kit.sampling.sampler import BatchBuffer, Sampler, with_bootstrap_values
from procgen_kit.sampling.wrapper_state import (
    WrapperStates,
    load_wrapper_states,
)
from procgen_kit.streams import enable_stack_dumps, redirect

# About how much all the runners together send per call. Chunks this small fit in Ray's object
# store, and let training stop between calls.
_CHUNK_BYTES = 24 * 2**20


class SampledChunk(NamedTuple):
    columns: Columns | None
    """Arrays of [t, n, ...], or None if the step limit has been reached."""
    steps: int
    episodes: list[Episode]


class EnvRunner:
    def __init__(self, spec: RunSpec, index: int, threads: int) -> None:
        self._spec, self._index, self._threads = spec, index, threads
        if spec.remote_runners:
            redirect(spec.run.output_log, spec.run.errors_log)
            record_notes_in(spec.run.notes_file)
            enable_stack_dumps()
            prepare_process(threads)

    def call(self, method: str, *arguments: Any) -> Any:
        """Run `method` for a remote caller. Return an error as a `Failure` with its location."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            return located_failure(error, self._spec.registry.submission)

    def start(
        self,
        steps_done: int,
        step_limit: float,
        states: WrapperStates,
        learner_gpus: float,
        each_model_option: bool,
    ) -> None:
        spec, settings = self._spec, self._spec.experiment.config
        seed = seed_sequence(spec.seed, Stream.RUNNERS, steps_done).spawn(self._index + 1)[-1]
        level_seed, action_seed = seed.spawn(2)
        if spec.remote_runners:
            seed_all(action_seed)
        envs = settings.num_envs_per_env_runner
        self._source = game_source(level_seed, step_limit, envs, self._threads)
        factory = EnvFactory.of(spec.experiment, spec.registry)
        self._env = make_training_env(
            factory, settings, self._source, envs, wrapper_seeds(level_seed)
        )
        self._wrapper_saver = make_wrapper_saver(self._env, factory, settings.env_config)
        if states:
            load_wrapper_states(self._env, states, training=True, runner=self._index)
        experiment = spec.experiment
        if learner_gpus and settings.precision != "fp32":  # 16-bit floats were meant for the GPU.
            experiment = experiment.with_config({"precision": "auto"})
        self._policy = build_policy(experiment, spec.registry, self._env, 0, each_model_option)
        self._policy.runner = self._index  # With `epsilon_per_env`, DQN's epsilons depend on it.
        self._sampler = Sampler(self._env, self._source, self._policy.act, lambda done: None)

    def load(
        self,
        weights: Any,
        own_state: dict[str, Any],
        attributes: PolicyAttributes,
        now: float,
        steps: int,
    ) -> None:
        if own_state:
            self._policy.load_state_dict(self._policy.state_dict() | copy.deepcopy(own_state))
        self._policy.set_weights(copy.deepcopy(weights))  # Arrays from Ray are read-only.
        restore_policy_attributes(self._policy, attributes)
        self._policy.now = now
        self._policy.on_global_var_update({"timestep": steps})
        self._loaded = copy.deepcopy(_own_state(self._policy)), _numbers(self._policy)

    def play(self, length: int) -> SampledChunk:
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
        return SampledChunk(columns, self._source.steps - before, episodes)

    def finish(self) -> tuple[NDArray[np.float32], WrapperStates]:
        """The batch's bootstrap values, and the wrapper states for a checkpoint."""
        if not is_same((_own_state(self._policy), _numbers(self._policy)), self._loaded):
            raise Failure(
                "the policy's act() changes its saved state, which an env runner cannot return to "
                "the learner. Change it in learn_on_batch, or set num_env_runners: 0."
            )
        return self._sampler.bootstrap_values(), self._wrapper_saver.states()

    def close(self) -> None:
        self._source.close()


def _own_state(policy: Any) -> dict[str, Any]:
    """Return, on the CPU, what a user's policy adds to a checkpoint, if its `act` may read that."""
    if not (isinstance(policy, BatchedPolicy) and defines(policy, "act")):
        return {}
    own = {
        k: v
        for k, v in policy.state_dict().items()
        if k not in ("model", "optimizers", "learning_rates")
    }
    return tree.map_structure(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, own)


def _numbers(policy: Any) -> dict[str, float]:
    """Return a user's policy's counters and the like, which `act` might change."""
    names = (
        vars(policy).keys() - {*SET_BY_KIT, *transient_names(policy)}
        if defines(policy, "act")
        else ()
    )
    return {name: vars(policy)[name] for name in names if type(vars(policy)[name]) in (int, float)}


class EnvRunnerGroup:
    def __init__(
        self,
        spec: RunSpec,
        policy: Any,
        saver: PolicySaver,
        source: GameSource,
        steps_done: int,
        heartbeat: Callable[[str, float], None],
        each_model_option: bool,
    ) -> None:
        """Spawn the env runners. Their steps and episodes will be added to `source`'s counts."""
        self.wrapper_states: WrapperStates = {}
        """The wrapper states of all the runners, in order, at the end of the last batch."""
        self._spec, self._policy, self._source = spec, policy, source
        self._saver = saver
        self._steps_done, self._heartbeat = steps_done, heartbeat
        self._each_model_option = each_model_option
        settings = spec.experiment.config
        self._envs_each = settings.num_envs_per_env_runner
        self._runners = [self._spawn(index) for index in range(settings.num_env_runners)]
        self._started, self._chunk_length = False, 1

    def sample(self, length: int) -> Columns:
        """Like `Sampler.sample`, with the runners' envs concatenated in order."""
        if not self._started:
            share = self._source.budget().steps / len(self._runners)
            gpus = self._policy.config["num_gpus"]
            self._call_all(
                "start", self._steps_done, share, self.wrapper_states, gpus, self._each_model_option
            )
            self._started = True
        policy = self._policy
        state = policy.get_weights(), _own_state(policy), self._saver.unsaved()
        self._call_all("load", *state, policy.now, self._steps_done + self._source.steps)
        self._buffers = BatchBuffer(length, self._spec.experiment.config.num_envs)
        taken = 0
        while taken < length:
            wanted = min(self._chunk_length, length - taken)
            got = self._store(self._call_all("play", wanted), taken)
            taken += got
            self._heartbeat("sampling", taken / length)
            if got < wanted:
                break
        if not taken:
            raise BudgetSpent
        values, states = zip(*self._call_all("finish"), strict=True)
        self.wrapper_states = {name: [s for own in states for s in own[name]] for name in states[0]}
        return with_bootstrap_values(self._buffers.first(taken), np.concatenate(values))

    def close(self) -> None:
        for runner in self._runners:
            if self._spec.remote_runners:
                ray.kill(runner)
            elif self._started:
                runner.close()

    def _spawn(self, index: int) -> Any:
        spec, learner_cpus = self._spec, self._spec.threads or 1
        if not spec.remote_runners:
            return EnvRunner(spec, index, learner_cpus)
        spare_cpus = int(ray.cluster_resources()["CPU"]) - learner_cpus
        if index < spare_cpus:
            return ray.remote(num_cpus=1)(EnvRunner).remote(spec, index, 1)
        # The learner is idle during sampling, so the remaining runners share its CPUs.
        threads = max(1, learner_cpus // (spec.experiment.config.num_env_runners - spare_cpus))
        return ray.remote(num_cpus=0)(EnvRunner).remote(spec, index, threads)

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        if not self._spec.remote_runners:
            return [getattr(runner, method)(*arguments) for runner in self._runners]
        pending = [runner.call.remote(method, *arguments) for runner in self._runners]
        while not self._started and ray.wait(pending, num_returns=len(pending), timeout=0.2)[1]:
            self._heartbeat("starting", 0)
        try:
            answers = ray.get(pending)
        except ray.exceptions.RayActorError as error:
            raise Failure(
                "an env runner died. The usual cause is a lack of memory: try fewer of them."
            ) from error
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer
        return answers

    def _store(self, chunks: list[SampledChunk], at: int) -> int:
        """Copy the chunks into the batch from time step `at`. Returns the shortest one's length."""
        for chunk in chunks:
            self._source.add_counts(chunk.steps, chunk.episodes)
        length = min(count_rows(chunk.columns) if chunk.columns else 0 for chunk in chunks)
        if length:
            parts = [select_rows(chunk.columns, slice(length)) for chunk in chunks]
            for index, part in enumerate(parts):
                slots = slice(index * self._envs_each, (index + 1) * self._envs_each)
                self._buffers.store(part, slice(at, at + length), slots)
            size = sum(array.nbytes for array in tree.flatten(parts))
            self._chunk_length = min(math.ceil(_CHUNK_BYTES * length / size), 32)
        return length
