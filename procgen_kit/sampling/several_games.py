"""Divide a batch's envs among an experiment's games. Each game has its own wrappers."""

from evaluator.documents.errors import InputError
from evaluator.games.interface import episodes_per_slot
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.sampling.batched import BatchedEnv, ConcatenatedEnvs


class SeveralGames(ConcatenatedEnvs):
    def __init__(self, by_game: dict[str, BatchedEnv]) -> None:
        super().__init__(*by_game.values())
        self.by_game = by_game
        spaces = self.observation_space, self.action_space
        for game, env in by_game.items():
            if (env.observation_space, env.action_space) != spaces:
                raise InputError(
                    f"the wrappers give {game} other observations or actions than "
                    f"{next(iter(by_game))}, so one network cannot play both. Make them the same."
                )


def envs_by_game(games: tuple[str, ...], count: int) -> dict[str, int]:
    """Divide `count` envs as evenly as possible. The first games get any that are left over."""
    shares = episodes_per_slot(count, len(games)).tolist()
    return {game: share for game, share in zip(games, shares, strict=True) if share}


def group_sizes(settings: AlgorithmSettings, count: int) -> list[int]:
    """Return the sizes of the groups in which `count` envs are stepped: two if they overlap."""
    return [count // 2, count - count // 2] if settings.overlap_sampling and count > 1 else [count]


def game_of_each_env(settings: AlgorithmSettings) -> list[str]:
    """Return the game of each of a training batch's N envs."""
    in_one_runner = [
        game
        for size in group_sizes(settings, settings.num_envs_per_env_runner)
        for game, share in envs_by_game(settings.env_config.games, size).items()
        for _ in range(share)
    ]
    return in_one_runner * max(1, settings.num_env_runners)
