"""An agent's envs, with its wrappers, as a Gymnasium vector env."""

from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium
import numpy as np
import tree
from gymnasium.vector import AutoresetMode

from evaluator.documents.errors import Failure, InputError
from evaluator.games.engine import LocalSource
from evaluator.games.interface import GameSource
from evaluator.proxy.client import set_spaces, vector_info
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.gym import options as checks
from procgen_kit.gym.envs import METADATA, Info
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.several_games import envs_by_game

MakeEnvs = Callable[[EnvConfig, GameSource, int, np.random.Generator], BatchedEnv]


class AgentVectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Resets in the step that ends an episode, as in training, so that wrappers act the same."""

    def __init__(
        self,
        make_envs: MakeEnvs,
        config: EnvConfig,
        num_envs: int,
        seed: int | None,
        render_mode: str | None,
    ) -> None:
        self._source: LocalSource | None = None
        checks.check_num_envs(num_envs)
        checks.check_render_mode(render_mode)
        if num_envs < len(config.games):
            raise InputError(
                f"num_envs is {num_envs}, which is too few for {len(config.games)} games. "
                "Raise it, or choose a game with env_name=..."
            )
        self._make_envs, self._config = make_envs, config
        self.num_envs, self.render_mode = num_envs, render_mode
        self.metadata = METADATA | {"autoreset_mode": AutoresetMode.SAME_STEP}
        shares = envs_by_game(config.games, num_envs)
        self.games = tuple(game for game, share in shares.items() for _ in range(share))
        self._first_seed = seed
        self._env = self._open(np.random.default_rng(0), None)  # For its spaces.
        self.close_extras()
        set_spaces(self, self._env.observation_space, self._env.action_space)

    def __reduce__(self) -> NoReturn:
        raise Failure("an agent's env cannot be copied or pickled. Call agent.make_env() again.")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Begin again with new envs, since a batched wrapper can be reset only once."""
        checks.check_reset_options(options := options or {}, "level_seed")
        levels = checks.requested_levels(options, self.num_envs, self._config.distribution_mode)
        super().reset(seed=self._first_seed if seed is None else seed)
        self._first_seed = None
        self._env = self._open(self.np_random, levels)
        return tree.map_structure(np.copy, self._env.reset()), self._info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        self._open_source()
        actions = checks.checked_actions(actions, self.num_envs, int(self._env.action_space.n))
        observations, rewards, ends = self._env.step(actions)
        observations = tree.map_structure(np.copy, observations)  # A wrapper may reuse its array.
        return observations, rewards, ends, np.zeros(self.num_envs, bool), self._info()

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._open_source().render()) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        if self._source:
            self._source.close()
        self._source = None

    def _open(self, seeds: np.random.Generator, levels: list[int] | None) -> BatchedEnv:
        self.close_extras()
        self.closed = False
        self._source = LocalSource(
            np.random.SeedSequence(seeds.integers(2**63)),
            choose_level=(lambda slot, ended: levels[slot]) if levels else None,
            can_render=bool(self.render_mode),
        )
        wrapper_seeds = np.random.default_rng(seeds.integers(2**63))
        return self._make_envs(self._config, self._source, self.num_envs, wrapper_seeds)

    def _open_source(self) -> LocalSource:
        if not self._source:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        return self._source

    def _info(self) -> Info:
        source = self._open_source()
        info = vector_info(np.ones(self.num_envs, bool), level_seed=source.level_seeds())
        if not (episodes := source.take_episodes()):
            return info
        ended = np.zeros(self.num_envs, bool)
        returns = np.zeros(self.num_envs)
        lengths, levels = np.zeros((2, self.num_envs), np.int64)
        for each in episodes:
            assert each.level_seed is not None  # Only the judge hides levels.
            ended[each.slot], levels[each.slot] = True, each.level_seed
            returns[each.slot], lengths[each.slot] = each.raw_return, each.steps
        return info | vector_info(ended, episode={"r": returns, "l": lengths, "level_seed": levels})
