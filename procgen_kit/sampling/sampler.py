"""Play N envs for T steps, and keep what happened as one [T, N] batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from numpy.typing import NDArray

from evaluator.games.interface import BudgetSpent
from procgen_kit.learning.actions import choose
from procgen_kit.learning.network import Columns, count_rows, rows
from procgen_kit.sampling.batched import BatchedEnv

Act = Callable[[Columns], tuple[torch.Tensor, torch.Tensor]]
"""From a network's inputs to its logits and values."""


class Cursor:
    """Where N envs stand, as a network's inputs."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env = env
        self.inputs: Columns = {
            "obs": env.reset(),
            "episode_starts": np.ones(env.num_envs, bool),
            "prev_actions": np.zeros(env.num_envs, np.int64),
        }

    def advance(self, actions: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        observations, rewards, ends = self._env.step(actions.copy())
        ends = np.asarray(ends, bool)
        self.inputs = {
            "obs": observations,
            "episode_starts": ends,
            "prev_actions": np.where(ends, 0, actions),
        }
        return np.asarray(rewards, np.float32), ends


class Sampler:
    def __init__(self, env: BatchedEnv, act: Act, on_step: Callable[[float], None]) -> None:
        """`on_step` is told after each step how much of the batch is in. It may raise to stop."""
        self._cursor, self._act, self._on_step = Cursor(env), act, on_step
        self._buffers: Columns = {}

    def sample(self, length: int) -> Columns:
        """Arrays of [T, N, ...] under RLlib's column names, lent until the next call.

        T is `length`, or less if the steps run out first.
        """
        taken = 0
        try:
            while taken < length:
                self._step(taken, length)
                taken += 1
                self._on_step(taken / length)
        except BudgetSpent:
            if not taken:
                raise
        batch: Columns = rows(self._buffers, slice(taken))
        _, last_values = self._act(self._cursor.inputs)
        following = np.concatenate([batch["vf_preds"][1:], last_values.numpy()[None]])
        return batch | {"values_bootstrapped": following}

    def _step(self, t: int, length: int) -> None:
        inputs = self._cursor.inputs
        logits, values = self._act(inputs)
        actions = choose(logits).numpy()
        choice = {
            "actions": actions,
            "action_dist_inputs": logits.numpy(),
            "vf_preds": values.numpy(),
        }
        self._store(inputs | choice, t, length)  # Before the step: a wrapper may reuse its array.
        rewards, ends = self._cursor.advance(actions)
        self._store({"rewards": rewards, "terminateds": ends}, t, length)

    def _store(self, columns: Columns, t: int, length: int) -> None:
        def allocate(array: NDArray[Any]) -> NDArray[Any]:
            return np.empty((length, *array.shape), array.dtype)

        for name, column in columns.items():
            if name not in self._buffers or count_rows(self._buffers[name]) < length:
                self._buffers[name] = tree.map_structure(allocate, column)
            buffers = tree.flatten(self._buffers[name])
            for buffer, array in zip(buffers, tree.flatten(column), strict=True):
                buffer[t] = array
