"""Play N envs for T steps, and keep what happened as one [T, N] batch."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
import torch
import tree
from numpy.typing import NDArray
from torch import Tensor

from evaluator.documents.errors import InputError
from evaluator.games.interface import BudgetSpent
from procgen_kit.learning.network import Columns, select_rows
from procgen_kit.sampling.batched import BatchedEnv, Observations, Transition


def sample_actions(
    logits: Tensor, temperature: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """One action a row, drawn from softmax(logits / temperature); the likeliest at 0.

    By the Gumbel-max trick, which unlike `torch.multinomial` needs no wait for the device.
    """
    noise = -torch.empty_like(logits).exponential_(generator=generator).clamp_(min=1e-20).log()
    return (logits + temperature * noise).argmax(-1)


class DoubleBufferedEnvs(BatchedEnv):
    """The sampler takes it apart. To anything else it is one env."""

    def __init__(self, first: BatchedEnv, second: BatchedEnv) -> None:
        self.envs = first, second
        self.parts = [(slice(first.num_envs), first), (slice(first.num_envs, None), second)]
        self.num_envs = first.num_envs + second.num_envs
        self.observation_space, self.action_space = first.observation_space, first.action_space

    def reset(self) -> Observations:
        return _concatenate([env.reset() for env in self.envs])

    def step(self, actions: NDArray[np.int64]) -> Transition:
        return _concatenate([env.step(actions[slots]) for slots, env in self.parts])


def _concatenate(halves: list[Observations]) -> Observations:
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *halves)


class BatchBuffer:
    def __init__(self, envs: int) -> None:
        self._length, self._envs = 0, envs
        self._columns: Columns = {}

    def make_room(self, length: int) -> None:
        if length > self._length:
            self._length, self._columns = length, {}

    def store(self, columns: Columns, when: int | slice, slots: slice) -> None:
        """Arrays of [n, ...] for one step, or of [t, n, ...] for a slice of steps."""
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
    """`batch`, with the value of what followed each step."""
    following = np.concatenate([batch["vf_preds"][1:], last_values[None]])
    return batch | {"values_bootstrapped": following}


Act = Callable[[Columns], tuple[torch.Tensor, ...]]
"""From a network's inputs to its logits, its values and, if it is recurrent, its next state."""


class EnvState:
    """Where N envs stand, as a network's inputs.

    `state` is among them once a network has given one. Until then, every episode is starting.
    """

    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        self.inputs: Columns = {
            "obs": env.reset(),
            "episode_starts": np.ones(env.num_envs, bool),
            "prev_actions": np.zeros(env.num_envs, np.int64),
        }
        _check_space(self.inputs["obs"], env.observation_space)

    def remember(self, state: torch.Tensor, slots: Any = slice(None)) -> Columns:
        """Keep the `state` that `slots` have come to. Returns the inputs that led to it."""
        blank = np.zeros((self._env.num_envs, state.shape[1]), np.float32)
        before = {"state": blank} | self.inputs
        self.inputs = before | {"state": before["state"].copy()}
        self.inputs["state"][slots] = state.numpy()
        return before

    def advance(self, actions: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        observations, rewards, ends = self._env.step(actions.copy())
        ends = np.asarray(ends, bool)
        self.inputs = self.inputs | {
            "obs": observations,
            "episode_starts": ends,
            "prev_actions": np.where(ends, 0, actions),
        }
        return np.asarray(rewards, np.float32), ends


def _check_space(observations: Any, space: gymnasium.Space[Any]) -> None:
    """Networks take their sizes and their scale from the space, so it must be true."""
    if isinstance(space, gymnasium.spaces.Dict):
        for key, part in space.items():
            _check_space(observations[key], part)
        return
    shape, kind = observations.shape[1:], observations.dtype
    if shape != space.shape or (kind.kind == "f" and np.dtype(space.dtype).kind != "f"):
        raise InputError(
            f"the env's observations are {kind} shaped {shape}, but its observation_space says "
            f"{space.dtype} shaped {space.shape}. Set that in the wrapper that changes them."
        )


class Sampler:
    def __init__(self, env: BatchedEnv, act: Act, on_progress: Callable[[float], None]) -> None:
        """`on_progress` hears after each step how much of the batch is in, and may raise."""
        parts = env.parts if isinstance(env, DoubleBufferedEnvs) else [(slice(None), env)]
        self._parts = [(slots, EnvState(part)) for slots, part in parts]
        self._act, self._on_progress = act, on_progress
        self._buffers = BatchBuffer(env.num_envs)

    def sample(self, length: int) -> Columns:
        """Arrays of [T, N, ...] under RLlib's column names, lent until the next call.

        T is `length`, or less if the steps run out first.
        """
        return with_bootstrap_values(self.play(length), self.values_now())

    def play(self, length: int) -> Columns:
        """All of `sample` but its look ahead."""
        self._buffers.make_room(length)
        steps = self._overlapped if len(self._parts) > 1 else self._in_turn
        taken = 0
        try:
            for taken in steps(length):
                self._on_progress(taken / length)
        except BudgetSpent:
            if not taken:
                raise
        return self._buffers.first(taken)

    def values_now(self) -> NDArray[np.float32]:
        return np.concatenate(
            [self._act(env_state.inputs)[1].numpy() for _, env_state in self._parts]
        )

    def _in_turn(self, length: int) -> Iterator[int]:
        for t in range(length):
            self._advance(0, t, self._decide(0, t))
            yield t + 1

    def _overlapped(self, length: int) -> Iterator[int]:
        """While one half's games step in another thread, the network decides for the other."""
        with ThreadPoolExecutor(1) as aside:
            first = self._decide(0, 0)
            for t in range(length):
                stepping = aside.submit(self._advance, 0, t, first)
                second = self._decide(1, t)
                stepping.result()
                stepping = aside.submit(self._advance, 1, t, second)
                if t + 1 < length:
                    first = self._decide(0, t + 1)
                stepping.result()
                yield t + 1

    def _decide(self, part: int, t: int) -> NDArray[np.int64]:
        slots, env_state = self._parts[part]
        logits, values, *state = self._act(env_state.inputs)
        inputs = env_state.remember(state[0]) if state else env_state.inputs
        actions = sample_actions(logits).numpy()
        choice = {
            "actions": actions,
            "action_dist_inputs": logits.numpy(),
            "vf_preds": values.numpy(),
        }
        # Before the step: a wrapper may reuse its array.
        self._buffers.store(inputs | choice, t, slots)
        return actions

    def _advance(self, part: int, t: int, actions: NDArray[np.int64]) -> None:
        slots, env_state = self._parts[part]
        rewards, ends = env_state.advance(actions)
        self._buffers.store({"rewards": rewards, "terminateds": ends}, t, slots)
