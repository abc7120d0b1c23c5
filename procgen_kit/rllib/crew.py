"""Sample one batch from several env runners: Ray's workers, or under `--debug`, plain objects."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
import tree

from evaluator.documents.errors import Failure
from evaluator.games.interface import BudgetSpent, GameSource
from procgen_kit.learning.network import Columns, count_rows, rows
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.runner import Piece, Runner
from procgen_kit.sampling.buffers import Buffers, bootstrapped
from procgen_kit.sampling.building import WrapperStates

# What the runners send at once, together. It fits in Ray's store, and leaves time to stop between.
_BYTES_AT_ONCE = 24 * 2**20


class Crew:
    def __init__(
        self,
        job: Job,
        policy: Any,
        source: GameSource,
        steps_done: int,
        beat: Callable[[str, float], None],
    ) -> None:
        """The runners' steps and episodes are counted in `source`'s account."""
        self.wrapper_states: WrapperStates = {}
        """All of the runners', as they stood after the last batch."""
        self._job, self._policy, self._source = job, policy, source
        self._steps_done, self._beat = steps_done, beat
        settings = job.experiment.config
        self._envs_each = settings.num_envs_per_env_runner
        self._buffers = Buffers(settings.num_envs)
        self._runners = [self._hire(index) for index in range(settings.num_env_runners)]
        self._started, self._steps_at_once = False, 1

    def sample(self, length: int) -> Columns:
        """As `Sampler.sample`, with each runner's envs after the last one's."""
        if not self._started:
            share = self._source.budget().steps / len(self._runners)
            self._ask("start", self._steps_done, share, self.wrapper_states)
            self._started = True
        self._ask("load", self._policy.get_weights(), self._policy.now)
        self._buffers.make_room(length)
        taken = 0
        while taken < length:
            wanted = min(self._steps_at_once, length - taken)
            got = self._store(self._ask("play", wanted), taken)
            taken += got
            self._beat("sampling", taken / length)
            if got < wanted:
                break
        if not taken:
            raise BudgetSpent
        values, states = zip(*self._ask("finish"), strict=True)
        self.wrapper_states = {name: [s for own in states for s in own[name]] for name in states[0]}
        return bootstrapped(self._buffers.first(taken), np.concatenate(values))

    def close(self) -> None:
        for runner in self._runners:
            if self._job.own_process:
                ray.kill(runner)
            elif self._started:
                runner.close()

    def _hire(self, index: int) -> Any:
        job = self._job
        sharing = job.experiment.config.num_env_runners - job.spare_cpus
        if not job.own_process:
            return Runner(job, index, job.cpus)
        # The trial only waits while they sample, so its CPUs are free for those with none.
        cpus, threads = (1, 1) if index < job.spare_cpus else (0, max(1, job.cpus // sharing))
        return ray.remote(num_cpus=cpus)(Runner).remote(job, index, threads)

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        if not self._job.own_process:
            return [getattr(runner, method)(*arguments) for runner in self._runners]
        pending = [runner.call.remote(method, *arguments) for runner in self._runners]
        while not self._started and ray.wait(pending, num_returns=len(pending), timeout=0.2)[1]:
            self._beat("starting", 0)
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

    def _store(self, pieces: list[Piece], at: int) -> int:
        """Returns for how many steps every runner has sent its part."""
        for piece in pieces:
            self._source.count_in(piece.steps, piece.episodes)
        length = min(count_rows(piece.columns) if piece.columns else 0 for piece in pieces)
        if length:
            parts = [rows(piece.columns, slice(length)) for piece in pieces]
            for index, part in enumerate(parts):
                slots = slice(index * self._envs_each, (index + 1) * self._envs_each)
                self._buffers.store(part, slice(at, at + length), slots)
            size = sum(array.nbytes for array in tree.flatten(parts))
            self._steps_at_once = min(math.ceil(_BYTES_AT_ONCE * length / size), 32)
        return length
