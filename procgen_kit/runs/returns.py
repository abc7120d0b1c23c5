"""Summarise a run's episodes, for each of its games and over all of them."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evaluator.games.interface import Episode
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.sampling.several_games import game_of_each_env

# Each of these keys makes training's episodes differ from a test's on the training levels.
_KEYS_THAT_BIAS_TRAINING = ("level_sampler", "exploration_epsilon", "final_epsilon")


def training_returns_are_biased(config: Mapping[str, Any]) -> bool:
    """Whether an experiment's `config` chooses its levels, or explores with random actions."""
    return any(config.get(key) is not None for key in _KEYS_THAT_BIAS_TRAINING)


def summarise_episodes(
    by_game: Mapping[str, Iterable[Episode]], config: EnvConfig
) -> dict[str, Any]:
    """Episode statistics under Tune's usual names. All are None until each game has an episode.

    With several games, each game counts equally, and `games` holds its own statistics.
    """
    games = {game: _summarise_game(list(each), config, game) for game, each in by_game.items()}
    if len(games) == 1:
        return games[config.games[0]]
    combine: dict[str, Any] = {"episode_reward_min": min, "episode_reward_max": max}
    overall = {}
    for key in games[config.games[0]]:
        values = [each[key] for each in games.values()]
        overall[key] = None if None in values else combine.get(key, statistics.fmean)(values)
    return overall | {"games": games}


def _summarise_game(episodes: list[Episode], config: EnvConfig, game: str) -> dict[str, Any]:
    returns = [episode.raw_return for episode in episodes]
    mean = statistics.fmean(returns) if returns else None
    return {
        "episode_reward_mean": mean,
        "episode_reward_min": min(returns, default=None),
        "episode_reward_max": max(returns, default=None),
        "episode_len_mean": statistics.fmean(e.steps for e in episodes) if episodes else None,
        "score": None if mean is None else config.for_game(game).score_range.score(mean),
    }


class RecentEpisodes:
    """Equally many of the latest training episodes of each env.

    All envs start together, at a resume too, so the first episodes to end are the short ones. In
    maze those are all wins. A game therefore has no statistics until all its envs have their share.
    """

    def __init__(self, settings: AlgorithmSettings) -> None:
        self._config, self._games = settings.env_config, game_of_each_env(settings)
        window = settings.metrics_num_episodes_for_smoothing
        self._by_env = [
            deque[Episode](maxlen=math.ceil(window / self._games.count(game)))
            for game in self._games
        ]

    def __iter__(self) -> Iterator[Episode]:
        return (episode for episodes in self._by_env for episode in episodes)

    def add(self, episode: Episode) -> None:
        self._by_env[episode.slot].append(episode)

    def summary(self) -> dict[str, Any]:
        envs = zip(self._games, self._by_env, strict=True)
        incomplete = {game for game, episodes in envs if len(episodes) != episodes.maxlen}
        by_game: dict[str, list[Episode]] = {game: [] for game in self._config.games}
        for episode in self:
            if (game := self._games[episode.slot]) not in incomplete:
                by_game[game].append(episode)
        summary = summarise_episodes(by_game, self._config)
        summary["balanced_reward_mean"] = summary["episode_reward_mean"]
        if len(by_game) > 1:
            summary["balanced_score"] = summary["score"]
        return summary
