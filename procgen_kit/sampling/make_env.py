"""Build an experiment's env from its creator and its wrappers."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from numpy.random import Generator, default_rng

from evaluator.documents.errors import InputError
from evaluator.games.interface import GameSource
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.listed import load_listed
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.sampling.batched import BatchedEnv, layers_of
from procgen_kit.sampling.env_seeds import call_old_seed_method, seed_generators, seeds_from
from procgen_kit.sampling.games import use_source
from procgen_kit.sampling.rewards import with_training_rewards
from procgen_kit.sampling.sampler import DoubleBufferedEnvs
from procgen_kit.sampling.several_games import SeveralGames, envs_by_game, group_sizes
from procgen_kit.sampling.single import EnvLoop, Wrapper, apply_wrapper, is_batched
from procgen_kit.sampling.wrapper_state import WrapperSaver, check_wrappers_can_load

EnvCreator = Callable[[dict[str, Any]], Any]


class EnvFactory(NamedTuple):
    """An experiment's env creator and its wrappers, innermost first."""

    creator: EnvCreator
    wrappers: Sequence[Wrapper] = ()

    @classmethod
    def of(cls, experiment: Experiment, registry: PluginRegistry) -> "EnvFactory":
        wrappers = load_listed(experiment.config.wrappers, PluginKind.WRAPPER, registry)
        return cls(registry.load(PluginKind.ENV, experiment.env), wrappers)

    def wrappers_in(self, rollout: bool) -> list[Wrapper]:
        skipped = [w for w in self.wrappers if rollout and getattr(w.func, "training_only", False)]
        return [w for w in self.wrappers if w not in skipped]


def make_env(
    factory: EnvFactory,
    config: EnvConfig,
    source: GameSource,
    count: int,
    rollout: bool,
    seeds: Generator | None = None,
) -> BatchedEnv:
    """Build `count` envs. `seeds` seeds the generators of their wrappers and spaces."""

    def build(game: EnvConfig, share: int) -> BatchedEnv:
        return _envs_of_game(factory, game, source, share, rollout, seeds)

    return _for_each_game(build, config, count)


def _for_each_game(
    build: Callable[[EnvConfig, int], BatchedEnv], config: EnvConfig, count: int
) -> BatchedEnv:
    shares = envs_by_game(config.games, count)
    envs = {game: build(config.for_game(game), share) for game, share in shares.items()}
    return SeveralGames(envs) if len(config.games) > 1 else envs[config.games[0]]


def _envs_of_game(
    factory: EnvFactory,
    config: EnvConfig,
    source: GameSource,
    count: int,
    rollout: bool,
    seeds: Generator | None,
) -> BatchedEnv:
    with seeds_from(seeds):
        env = _wrapped_envs(factory, config, source, count, rollout)
        for layer in layers_of(env):
            seed_generators(layer)
            call_old_seed_method(layer)
    check_wrappers_can_load(env)
    return env


def _wrapped_envs(
    factory: EnvFactory, config: EnvConfig, source: GameSource, count: int, rollout: bool
) -> BatchedEnv:
    """Wrappers up to the last single-env wrapper are created once per env."""
    env_config = config.model_dump() | asdict(config.score_range) | {"rollout": rollout}
    wrappers = factory.wrappers_in(rollout)
    unbatched = max((i + 1 for i, each in enumerate(wrappers) if not is_batched(each)), default=0)

    def wrap(env: Any, layers: Sequence[Wrapper]) -> Any:
        for wrapper in layers:
            env = apply_wrapper(env, wrapper, copy.deepcopy(env_config))
        return env

    if unbatched:
        singles = (_create(factory.creator, env_config, source, 1) for _ in range(count))
        env: BatchedEnv = EnvLoop([wrap(each, wrappers[:unbatched]).envs[0] for each in singles])
    else:
        env = _create(factory.creator, env_config, source, count)
    return wrap(env, wrappers[unbatched:])


def _create(creator: EnvCreator, config: dict[str, Any], source: GameSource, n: int) -> BatchedEnv:
    """Create `n` envs. Call `creator` once if it returns a batch, otherwise once per env."""
    before = source.slots
    with use_source(source, n, config.keys()):
        env = creator(copy.deepcopy(config))
        if not isinstance(env, BatchedEnv) and source.slots == before + 1:
            env = EnvLoop([env, *(creator(copy.deepcopy(config)) for _ in range(n - 1))])
    if not isinstance(env, BatchedEnv) or source.slots != before + n:
        raise InputError(
            f"the env creator opened {source.slots - before} envs and returned a "
            f"{type(env).__name__}. It should return batched wrappers around one "
            "BatchedProcgen(config), or single-env wrappers around one ProcgenEnv(config) or "
            "ProcgenEnvWrapper(config)."
        )
    return env


def make_training_env(
    factory: EnvFactory,
    settings: AlgorithmSettings,
    source: GameSource,
    count: int,
    seeds: Generator,
) -> BatchedEnv:
    def build(game: EnvConfig, share: int) -> BatchedEnv:
        env = _envs_of_game(factory, game, source, share, rollout=False, seeds=seeds)
        return with_training_rewards(env, settings)  # Each game's rewards have their own scale.

    sizes = group_sizes(settings, count)
    groups = [_for_each_game(build, settings.env_config, size) for size in sizes]
    return DoubleBufferedEnvs(*groups) if len(groups) > 1 else groups[0]


def make_wrapper_saver(env: BatchedEnv, factory: EnvFactory, config: EnvConfig) -> WrapperSaver:
    one_game = config.for_game(config.games[0])
    return WrapperSaver(
        env, lambda source, count: make_env(factory, one_game, source, count, False, default_rng(0))
    )


def describe_path(env: BatchedEnv, settings: AlgorithmSettings) -> str:
    """Return the log line that says how envs are stepped: batched, or in a slower Python loop."""
    if any(isinstance(layer, EnvLoop) for layer in layers_of(env)):
        how = "with one engine each, in a Python loop (the slower path)"
    else:
        each_game = " for each game" if len(settings.env_config.games) > 1 else ""
        how = f"in one engine call{each_game} (the batched path)"
    runners = f"{settings.num_env_runners} runners, each with " if settings.num_env_runners else ""
    overlap = ", in two groups that step alternately" if settings.overlap_sampling else ""
    levels = (
        f", on levels chosen by {settings.level_sampler.name}" if settings.level_sampler else ""
    )
    return f"{runners}{settings.num_envs_per_env_runner} envs {how}{overlap}{levels}"
