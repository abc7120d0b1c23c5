"""Registers each game with Gymnasium as `procgen/<game>-v0`. Imports neither Ray nor torch."""

import gymnasium

from evaluator.games.library import under_judge
from evaluator.rules.ranges import GAMES
from procgen_kit.gym.envs import ProcgenGymEnv, ProcgenVectorEnv

__all__ = ["ProcgenGymEnv", "ProcgenVectorEnv"]

_MODULE = "procgen_kit.gym.judged" if under_judge() else "procgen_kit.gym.envs"

for _game in GAMES:
    gymnasium.register(
        f"procgen/{_game}-v0",
        entry_point=f"{_MODULE}:ProcgenGymEnv",
        vector_entry_point=f"{_MODULE}:ProcgenVectorEnv",
        kwargs={"env_name": _game, "game_of_id": _game},
    )
