"""Level samplers: plugins that choose the level of each training episode."""

import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from evaluator.documents.errors import InputError
from evaluator.games.interface import Episode
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.learning.columns import Columns
from procgen_kit.notes import note, note_once
from procgen_kit.plugins.attributes import AttributeSaver, restore_attributes
from procgen_kit.plugins.scan import BadReturnValue
from procgen_kit.sampling.several_games import game_of_each_env
from procgen_kit.sampling.trajectories import Trajectory, split


@dataclass(frozen=True)
class LevelContext:
    """What the kit passes to a level sampler's constructor."""

    game: str
    levels: range
    settings: Any
    np_random: np.random.Generator
    now: Callable[[], float] = float  # Outside a run, the time is `float()`, which is 0.
    """Returns the time at which the policy reads its schedules for the current batch."""


class LevelSampler(ABC):
    """Chooses the training levels of one game. Parameters after `context` are its options."""

    max_levels: ClassVar[int | None] = None
    """If set, an experiment with more training levels than this is refused."""

    def __init__(self, context: LevelContext) -> None:
        self.game = context.game
        self.levels = context.levels
        self.settings = context.settings
        self.np_random = context.np_random

    @abstractmethod
    def choose(self) -> int:
        """Return the level, one of `self.levels`, of an episode that is about to begin."""

    def on_episode_end(self, episode: Episode) -> None:  # noqa: B027
        """Called with each finished episode, before `choose` is called for the same env."""

    def on_trajectories(self, trajectories: list[Trajectory]) -> None:  # noqa: B027
        """Called with each batch's trajectories, before the policy learns from them."""

    def state_dict(self) -> dict[str, Any]:
        """The state to save in a checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the state that `state_dict` returned."""


class RunLevelSamplers:
    """A run's level samplers, one for each of its games."""

    def __init__(
        self,
        make_sampler: Callable[[LevelContext], LevelSampler],
        settings: AlgorithmSettings,
        seeds: np.random.Generator,
        now: Callable[[], float],
    ) -> None:
        assert settings.level_sampler
        config = settings.env_config
        self._name, self._levels = settings.level_sampler.name, config.level_range
        self._identity = [
            self._name,
            config.distribution_mode,
            config.start_level,
            config.num_levels,
        ]
        self._games = game_of_each_env(settings)
        self.by_game = {
            game: make_sampler(LevelContext(game, self._levels, settings, generator, now))
            for game, generator in zip(config.games, seeds.spawn(len(config.games)), strict=True)
        }
        if not all(hasattr(each, "levels") for each in self.by_game.values()):
            raise InputError(f"{self._name}'s __init__ should call super().__init__(context).")
        self._savers = {game: AttributeSaver(each) for game, each in self.by_game.items()}

    def choose_level(self, slot: int, ended: Episode | None) -> int:
        sampler = self.by_game[self._games[slot]]
        if ended:
            _call_hook(sampler.on_episode_end, ended)
        chosen = sampler.choose()
        # A level outside the training set would be a test level.
        if not hasattr(chosen, "__index__") or operator.index(chosen) not in self._levels:
            raise BadReturnValue(
                f"{type(sampler).__name__}.choose() returned {chosen!r:.60}. It should return a "
                f"whole number in self.levels, from {self._levels[0]:,} to {self._levels[-1]:,}.",
                sampler.choose,
            )
        return operator.index(chosen)

    def add_batch(self, batch: Columns) -> None:
        by_game = defaultdict(list)
        for trajectory in split(batch):
            by_game[self._games[trajectory.slot]].append(trajectory)
        for game, trajectories in by_game.items():
            _call_hook(self.by_game[game].on_trajectories, trajectories)

    def state_dict(self) -> dict[str, Any]:
        states = {game: sampler.state_dict() for game, sampler in self.by_game.items()}
        attributes = {game: saver.unsaved() for game, saver in self._savers.items()}
        return {"identity": self._identity, "games": states, "attributes": attributes}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore each game's state, if it was saved by the same plugin for the same levels."""
        state = state if state and state["identity"] == self._identity else {"games": {}}
        for game, sampler in self.by_game.items():
            if game in state["games"]:
                sampler.load_state_dict(state["games"][game])
                restore_attributes(sampler, state.get("attributes", {}).get(game, {}))
            else:
                note(
                    f"the checkpoint has no state of {self._name} for these levels of "
                    f"{game}. It starts fresh."
                )


def _call_hook(hook: Callable[[Any], Any], argument: Any) -> None:
    if hook(argument) is not None:
        note_once(f"what {hook.__qualname__} returns is ignored. To log a metric, use a callback.")
