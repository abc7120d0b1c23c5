"""Play a set number of whole episodes."""

from collections.abc import Callable

import numpy as np
import torch

from evaluator.games.interface import BudgetSpent, Episode, GameSource, shares
from procgen_kit.learning.actions import choose
from procgen_kit.learning.network import rows
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.sampler import Act, Cursor

MOST_ENVS = 64


def play(
    env: BatchedEnv,
    source: GameSource,
    act: Act,
    count: int,
    *,
    seed: np.random.SeedSequence,
    temperature: float = 1.0,
    on_progress: Callable[[int], None] = lambda episodes_done: None,
) -> list[Episode]:
    """`count` episodes, each env playing its fixed share; or fewer if the budget runs out."""
    owed = shares(count, env.num_envs)
    generator = torch.Generator().manual_seed(seed.spawn(1)[0].generate_state(1).item())
    cursor, played = Cursor(env), []
    while owed.any():
        live = owed > 0
        logits, _, *state = act(cursor.inputs if live.all() else rows(cursor.inputs, live))
        if state:
            cursor.remember(state[0], live)
        actions = np.zeros(env.num_envs, np.int64)  # The engine cannot leave finished envs out.
        actions[live] = choose(logits, temperature, generator).numpy()
        try:
            cursor.advance(actions)
        except BudgetSpent:
            break
        for episode in source.take_episodes():
            if owed[episode.slot]:
                owed[episode.slot] -= 1
                played.append(episode)
        on_progress(len(played))
    return played
