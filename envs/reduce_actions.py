"""Leave out the actions that only repeat others, by one rule for all games."""

from typing import Annotated

from gymnasium.spaces import Discrete
from pydantic import Field

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    BatchedEnv,
    BatchedWrapper,
)

MOVES = 9  # Eight directions, and none. The engine's six special actions come after them.


class ReduceActions(BatchedWrapper):
    """Keeps the moves and the first `specials` special actions.

    In none of the 16 games do the last two differ from all the others, so 4 loses nothing. With
    2, ninja loses two of its four throws; with 1, three, and starpilot cannot shoot backwards.
    """

    def __init__(self, env: BatchedEnv, specials: Annotated[int, Field(ge=0, le=6)] = 4) -> None:
        super().__init__(env)
        self.action_space = Discrete(min(MOVES + specials, int(env.action_space.n)))


register_wrapper("reduce_actions", ReduceActions)
