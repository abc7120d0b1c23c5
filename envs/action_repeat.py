"""Action repeat (frame skip). Step limits, schedules and curves still count every engine step."""

import numpy as np
from pydantic import PositiveInt

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import Actions, BatchedEnv, BatchedWrapper, Transition


class ActionRepeat(BatchedWrapper):
    """Repeats each action `times` times, and sums the rewards.

    All envs step together, so an env whose episode ends early takes the no-op action for the
    remaining repeats, in its next episode. They count as steps, but their rewards are discarded.
    """

    def __init__(self, env: BatchedEnv, times: PositiveInt = 2) -> None:
        super().__init__(env)
        if env.idle_action is None:
            raise ValueError(
                "a wrapper has renumbered the actions, so the no-op action is unknown. "
                "List action_repeat before that wrapper, or set idle_action in that wrapper."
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
