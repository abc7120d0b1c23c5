"""Summarise a run's episodes, for each of its games and over all of them."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping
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
    """Each game's latest training episodes, and each env's latest returns."""

    def __init__(self, settings: AlgorithmSettings, saved: Iterable[Episode]) -> None:
        self._config, self._games = settings.env_config, game_of_each_env(settings)
        window = settings.metrics_num_episodes_for_smoothing
        self._by_game = {game: deque[Episode](maxlen=window) for game in self._config.games}
        self._returns_by_env = [
            deque[float](maxlen=math.ceil(window / self._games.count(game))) for game in self._games
        ]
        for episode in saved:  # Its slot may be another game's now, if the number of envs changed.
            game = episode.game if episode.game in self._by_game else self._config.games[0]
            self._by_game[str(game)].append(episode)

    def __iter__(self) -> Any:
        return (episode for episodes in self._by_game.values() for episode in episodes)

    def add(self, episode: Episode) -> None:
        self._by_game[self._games[episode.slot]].append(episode)
        self._returns_by_env[episode.slot].append(episode.raw_return)

    def summary(self) -> dict[str, Any]:
        return summarise_episodes(self._by_game, self._config)

    def balanced_summary(self) -> dict[str, float | None]:
        """The means of equally many latest episodes from each env, once each env has that many.

        All envs start together, at a resume too, so the first episodes to end are the short ones.
        `summary` is biased by them for a while, and so must not decide anything.
        """
        several = len(self._by_game) > 1  # Then only the score says which policy is better.
        if any(len(returns) != returns.maxlen for returns in self._returns_by_env):
            keys = (
                ["balanced_reward_mean", "balanced_score"] if several else ["balanced_reward_mean"]
            )
            return dict.fromkeys(keys)
        returns: dict[str, list[float]] = {game: [] for game in self._by_game}
        for game, own in zip(self._games, self._returns_by_env, strict=True):
            returns[game] += own
        means = {game: statistics.fmean(each) for game, each in returns.items()}
        summary: dict[str, float | None] = {
            "balanced_reward_mean": statistics.fmean(means.values())
        }
        if several:
            scores = (self._config.for_game(g).score_range.score(m) for g, m in means.items())
            summary["balanced_score"] = statistics.fmean(scores)
        return summary
