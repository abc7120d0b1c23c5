"""Remove the actions that duplicate other actions, using the same rule for every game."""

from typing import Annotated

from gymnasium.spaces import Discrete
from pydantic import Field

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import BatchedEnv, BatchedWrapper

MOVES = 9  # Eight directions and the no-op. The engine's six special actions come after these.


class ReduceActions(BatchedWrapper):
    """Keeps the nine movement actions and the first `specials` special actions.

    The default of 4 loses nothing: in all 16 games, the last two actions duplicate others. With 2,
    ninja loses two of its four throws. With 1, it loses three and starpilot cannot shoot backwards.
    """

    def __init__(self, env: BatchedEnv, specials: Annotated[int, Field(ge=0, le=6)] = 4) -> None:
        super().__init__(env)
        self.action_space = Discrete(min(MOVES + specials, int(env.action_space.n)))


register_wrapper("reduce_actions", ReduceActions)
