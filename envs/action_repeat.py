"""Decide less often. Limits, schedules and curves still count every step of the engine."""

import numpy as np
from pydantic import PositiveInt

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    Actions,
    BatchedEnv,
    BatchedWrapper,
    Transition,
)


class ActionRepeat(BatchedWrapper):
    """Takes each action `times` times, and sums the rewards.

    The engine steps all its games together. So one whose episode ends midway idles through the
    rest, in its next episode. Those steps count, and their rewards go to no action.
    """

    def __init__(self, env: BatchedEnv, times: PositiveInt = 2) -> None:
        super().__init__(env)
        if env.idle_action is None:
            raise ValueError(
                "a wrapper has renumbered the actions, so none is known to do nothing. "
                "List action_repeat before it, or give it an idle_action."
            )
        self.times, self.idle = times, env.idle_action

    def step(self, actions: Actions) -> Transition:
        total, ended = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        for _ in range(self.times):
            observations, rewards, ends = self.env.step(np.where(ended, self.idle, actions))
            total += np.where(ended, 0, rewards)
            ended |= ends
        return observations, total, ended


register_wrapper("action_repeat", ActionRepeat)
