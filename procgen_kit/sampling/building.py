"""Build an experiment's env from its creator, and save and load its wrappers' state."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from evaluator.documents.errors import InputError
from evaluator.games.interface import GameSource
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.halves import Halves
from procgen_kit.sampling.opening import opening_from
from procgen_kit.sampling.rewards import with_training_rewards
from procgen_kit.sampling.single import EnvLoop

Creator = Callable[[dict[str, Any]], Any]
WrapperStates = dict[str, list[Any]]


def build_env(
    creator: Creator, config: EnvConfig, source: GameSource, count: int, rollout: bool
) -> BatchedEnv:
    """`count` envs: one call of a creator that gives a batch, or `count` of one that does not."""
    filled = config.model_dump() | dataclasses.asdict(config.score_range) | {"rollout": rollout}
    before = source.slots
    with opening_from(source, count):
        env = creator(copy.deepcopy(filled))
        if not isinstance(env, BatchedEnv) and source.slots == before + 1:
            env = EnvLoop([env, *(creator(copy.deepcopy(filled)) for _ in range(count - 1))])
    if not isinstance(env, BatchedEnv) or source.slots != before + count:
        raise InputError(
            f"the env creator opened {source.slots - before} games and returned a "
            f"{type(env).__name__}. It should return batched wrappers around one "
            "BatchedProcgen(config), or one-env wrappers around one ProcgenEnv(config) or "
            "ProcgenEnvWrapper(config)."
        )
    return env


def training_env(
    creator: Creator, settings: AlgorithmSettings, source: GameSource, count: int
) -> BatchedEnv:
    def part(size: int) -> BatchedEnv:
        env = build_env(creator, settings.env_config, source, size, rollout=False)
        return with_training_rewards(env, settings)

    if settings.overlap_sampling and count > 1:
        return Halves(part(count // 2), part(count - count // 2))
    return part(count)


def describe_path(env: BatchedEnv, settings: AlgorithmSettings) -> str:
    looped = any(isinstance(layer, EnvLoop) for layer in _layers(env))
    how = "with one engine each, in a Python loop" if looped else "in one engine call"
    runners = f"{settings.num_env_runners} runners, each with " * bool(settings.num_env_runners)
    halves = ", in two halves that take turns" * settings.overlap_sampling
    path = "slower" if looped else "batched"
    return f"{runners}{settings.num_envs_per_env_runner} envs {how} (the {path} path){halves}"


def wrapper_states(env: BatchedEnv) -> WrapperStates:
    """The `state_dict()` of each wrapper that has one, by its class's name."""
    return {name: [each.state_dict() for each in layers] for name, layers in _stateful(env).items()}


def load_wrapper_states(env: BatchedEnv, states: WrapperStates, runner: int = 0) -> None:
    """Each runner takes the states after the last one's. If they are too few, they repeat."""
    for name, layers in _stateful(env).items():
        if not (saved := states.get(name)):
            print(f"Note: the checkpoint has no state for the wrapper {name}, which starts afresh.")
            continue
        for i, layer in enumerate(layers, runner * len(layers)):
            layer.load_state_dict(copy.deepcopy(saved[i % len(saved)]))


def _stateful(env: BatchedEnv) -> dict[str, list[Any]]:
    by_name = defaultdict(list)
    for layer in _layers(env):
        if hasattr(type(layer), "state_dict"):  # Of the type: gym's wrappers forward attributes.
            by_name[type(layer).__name__].append(layer)
    return by_name


def _layers(env: Any) -> Iterator[Any]:
    yield env
    inner = vars(env).get("env")
    for each in env.envs if isinstance(env, EnvLoop | Halves) else [] if inner is None else [inner]:
        yield from _layers(each)
