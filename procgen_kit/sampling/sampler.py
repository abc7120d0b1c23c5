"""Step N envs T times with a policy, and collect the transitions as one [T, N] batch."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
import torch
import tree
from numpy.typing import NDArray
from torch import Tensor

from evaluator.documents.errors import Failure, InputError
from evaluator.games.interface import BudgetSpent, GameSource
from procgen_kit.learning.columns import Columns, select_rows
from procgen_kit.plugins.scan import Diverged
from procgen_kit.sampling.batched import Actions, BatchedEnv, ConcatenatedEnvs
from procgen_kit.sampling.games import agent_step

Act = Callable[[Columns], tuple[Tensor, ...]]
"""A function from network inputs to logits, values and, for a recurrent network, the next state."""


def sample_actions(
    logits: Tensor, temperature: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """Sample one action per row from softmax(logits / temperature). Temperature 0 is argmax.

    This uses the Gumbel-max trick, which avoids the device sync that `torch.multinomial` needs.
    """
    noise = -torch.empty_like(logits).exponential_(generator=generator).clamp_(min=1e-20).log()
    return (logits + temperature * noise).argmax(-1)


def checked_act(act: Act, inputs: Columns) -> tuple[Tensor, ...]:
    """Return `act(inputs)`. Refuse results that would be broadcast, or sampled as action 0."""
    outputs, rows = act(inputs), len(inputs["episode_starts"])
    logits, values = outputs[:2]
    if logits.shape[:-1] != (rows,) or values.shape != (rows,):
        raise Failure(
            f"the policy's act() returned logits {list(logits.shape)} and values "
            f"{list(values.shape)} for {rows} envs. Return [{rows}, actions] and [{rows}]."
        )
    if np.isnan(logits.numpy()).any():
        raise Diverged(
            "NaN or infinity in the policy's logits. Try a lower lr or `precision: fp32`, and "
            "check what your wrappers and your act() return."
        )
    return outputs


class DoubleBufferedEnvs(ConcatenatedEnvs):
    """Two groups of envs that `Sampler` steps alternately. Other code sees one batched env."""


class BatchBuffer:
    """The [T, N, ...] arrays of one batch. Each batch has new ones, so a policy may keep them."""

    def __init__(self, length: int, envs: int) -> None:
        self._length, self._envs = length, envs
        self._columns: Columns = {}

    def store(self, columns: Columns, when: int | slice, slots: slice) -> None:
        """Copy in `columns`: [n, ...] arrays if `when` is one step, [t, n, ...] if a slice."""
        leading = 2 if isinstance(when, slice) else 1

        def allocate(array: NDArray[Any]) -> NDArray[Any]:
            return np.empty((self._length, self._envs, *array.shape[leading:]), array.dtype)

        for name, column in columns.items():
            if name not in self._columns:
                self._columns[name] = tree.map_structure(allocate, column)
            buffers = tree.flatten(self._columns[name])
            for buffer, array in zip(buffers, tree.flatten(column), strict=True):
                buffer[when, slots] = array

    def first(self, length: int) -> Columns:
        return select_rows(self._columns, slice(length))


def with_bootstrap_values(batch: Columns, last_values: NDArray[np.float32]) -> Columns:
    """Return `batch` with a `values_bootstrapped` column: the value of each next observation."""
    following = np.concatenate([batch["vf_preds"][1:], last_values[None]])
    return batch | {"values_bootstrapped": following}


class EnvState:
    """The current network inputs of N envs: observations, episode starts and previous actions.

    `inputs` has a recurrent `state` only after the network has returned one. No state is needed
    before that, because every episode is on its first step.
    """

    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        self.inputs: Columns = {
            "obs": env.reset(),
            "episode_starts": np.ones(env.num_envs, bool),
            "prev_actions": np.zeros(env.num_envs, np.int64),
        }
        _check_space(self.inputs["obs"], env.observation_space)

    def remember(self, state: Tensor, slots: Any = slice(None)) -> Columns:
        """Store the new recurrent `state` of the envs in `slots`. Return the previous inputs."""
        blank = np.zeros((self._env.num_envs, state.shape[1]), np.float32)
        before = {"state": blank} | self.inputs
        self.inputs = before | {"state": before["state"].copy()}
        self.inputs["state"][slots] = state.numpy()
        return before

    def advance(self, actions: Actions) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Step the envs and update `inputs`. Return the rewards and the done flags."""
        observations, rewards, ends = agent_step(self._env, actions.copy())
        ends = np.asarray(ends, bool)
        self.inputs = self.inputs | {
            "obs": observations,
            "episode_starts": ends,
            "prev_actions": np.where(ends, 0, actions),
        }
        return np.asarray(rewards, np.float32), ends


def _check_space(observations: Any, space: gymnasium.Space[Any]) -> None:
    """Check that observations match `space`, from which networks take their shape and scale."""
    if isinstance(space, gymnasium.spaces.Dict):
        for key, part in space.items():
            _check_space(observations[key], part)
        return
    shape, kind = observations.shape[1:], observations.dtype
    if shape != space.shape or (kind.kind == "f" and np.dtype(space.dtype).kind != "f"):
        raise InputError(
            f"the env's observations are {kind} shaped {shape}, but its observation_space says "
            f"{space.dtype} shaped {space.shape}. Update it in the wrapper that changes them."
        )


class Sampler:
    def __init__(
        self, env: BatchedEnv, source: GameSource, act: Act, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` gets the fraction of the batch collected after each step. It may raise."""
        parts = env.parts if isinstance(env, DoubleBufferedEnvs) else [(slice(None), env)]
        self._parts = [(slots, EnvState(part)) for slots, part in parts]
        self._source, self._act, self._on_progress = source, act, on_progress
        self._num_envs = env.num_envs
        self._buffers = BatchBuffer(0, env.num_envs)
        self._logits_checked = False

    def sample(self, length: int) -> Columns:
        """Return [T, N, ...] arrays under RLlib's column names.

        T is `length`, or less if the step budget runs out first.
        """
        return with_bootstrap_values(self.play(length), self.bootstrap_values())

    def play(self, length: int) -> Columns:
        """Collect a batch as `sample` does, but without the forward pass for bootstrap values."""
        self._buffers = BatchBuffer(length, self._num_envs)
        steps = self._step_overlapped if len(self._parts) > 1 else self._step_serially
        taken = 0
        try:
            for taken in steps(length):
                self._on_progress(taken / length)
        except BudgetSpent:
            if not taken:
                raise
        return self._buffers.first(taken)

    def bootstrap_values(self) -> NDArray[np.float32]:
        return np.concatenate([self._act(state.inputs)[1].numpy() for _, state in self._parts])

    def _step_serially(self, length: int) -> Iterator[int]:
        for t in range(length):
            self._advance(0, t, self._choose_actions(0, t))
            yield t + 1

    def _step_overlapped(self, length: int) -> Iterator[int]:
        """Step one group of envs in a thread while the network chooses actions for the other."""
        with ThreadPoolExecutor(1) as executor:
            first = self._choose_actions(0, 0)
            for t in range(length):
                stepping = executor.submit(self._advance, 0, t, first)
                second = self._choose_actions(1, t)
                stepping.result()
                stepping = executor.submit(self._advance, 1, t, second)
                if t + 1 < length:
                    first = self._choose_actions(0, t + 1)
                stepping.result()
                yield t + 1

    def _choose_actions(self, part: int, t: int) -> Actions:
        slots, env_state = self._parts[part]
        logits, values, *state = checked_act(self._act, env_state.inputs)
        if not self._logits_checked:  # Only once, since real logits could pass by chance.
            self._logits_checked = True
            if logits.min() >= 0 and np.allclose(logits.sum(1), 1):
                raise Failure("the policy's logits are probabilities. Return their logarithms.")
        inputs = env_state.remember(state[0]) if state else env_state.inputs
        actions = sample_actions(logits).numpy()
        outputs = {"action_dist_inputs": logits.numpy(), "vf_preds": values.numpy()}
        outputs["level_seed"] = self._source.level_seeds()[slots]
        # Store the observations before stepping, because a wrapper may overwrite its array.
        self._buffers.store(inputs | {"actions": actions} | outputs, t, slots)
        return actions

    def _advance(self, part: int, t: int, actions: Actions) -> None:
        slots, env_state = self._parts[part]
        rewards, ends = env_state.advance(actions)
        self._buffers.store({"rewards": rewards, "terminateds": ends}, t, slots)
