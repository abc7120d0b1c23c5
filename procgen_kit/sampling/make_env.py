"""Build an experiment's env from its creator and its wrappers, and save and load their state."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from evaluator.documents.errors import InputError
from evaluator.games.interface import GameSource
from procgen_kit.experiment.experiment import Experiment
from procgen_kit.experiment.listed import load_listed
from procgen_kit.experiment.settings import AlgorithmSettings, EnvConfig
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.games import opening_from
from procgen_kit.sampling.rewards import with_training_rewards
from procgen_kit.sampling.sampler import DoubleBufferedEnvs
from procgen_kit.sampling.single import EnvLoop, Wrapper, apply_wrapper, is_batched

WrapperStates = dict[str, list[Any]]


class EnvFactory(NamedTuple):
    creator: Callable[[dict[str, Any]], Any]
    wrappers: Sequence[Wrapper] = ()

    @classmethod
    def of(cls, experiment: Experiment, registry: PluginRegistry) -> "EnvFactory":
        wrappers = load_listed(experiment.config.wrappers, PluginKind.WRAPPER, registry)
        return cls(registry.load(PluginKind.ENV, experiment.env), wrappers)

    def wrappers_in(self, rollout: bool) -> list[Wrapper]:
        left_out = [w for w in self.wrappers if rollout and getattr(w.func, "training_only", False)]
        return [w for w in self.wrappers if w not in left_out]


def make_env(
    plan: EnvFactory, config: EnvConfig, source: GameSource, count: int, rollout: bool
) -> BatchedEnv:
    """`count` envs. A one-env wrapper, and all that is listed before it, is made once for each."""
    filled = config.model_dump() | dataclasses.asdict(config.score_range) | {"rollout": rollout}
    wrappers = plan.wrappers_in(rollout)
    looped = max((i + 1 for i, each in enumerate(wrappers) if not is_batched(each)), default=0)

    def around(env: Any, some: Sequence[Wrapper]) -> Any:
        for wrapper in some:
            env = apply_wrapper(env, wrapper, copy.deepcopy(filled))
        return env

    if looped:
        singles = (_created(plan, filled, source, 1) for _ in range(count))
        env: BatchedEnv = EnvLoop([around(each, wrappers[:looped]).envs[0] for each in singles])
    else:
        env = _created(plan, filled, source, count)
    return around(env, wrappers[looped:])


def _created(
    plan: EnvFactory, config: dict[str, Any], source: GameSource, count: int
) -> BatchedEnv:
    """By one call of a creator that gives a batch, or `count` of one that does not."""
    before = source.slots
    with opening_from(source, count):
        env = plan.creator(copy.deepcopy(config))
        if not isinstance(env, BatchedEnv) and source.slots == before + 1:
            env = EnvLoop([env, *(plan.creator(copy.deepcopy(config)) for _ in range(count - 1))])
    if not isinstance(env, BatchedEnv) or source.slots != before + count:
        raise InputError(
            f"the env creator opened {source.slots - before} games and returned a "
            f"{type(env).__name__}. It should return batched wrappers around one "
            "BatchedProcgen(config), or one-env wrappers around one ProcgenEnv(config) or "
            "ProcgenEnvWrapper(config)."
        )
    return env


def make_training_env(
    plan: EnvFactory, settings: AlgorithmSettings, source: GameSource, count: int
) -> BatchedEnv:
    def part(size: int) -> BatchedEnv:
        env = make_env(plan, settings.env_config, source, size, rollout=False)
        return with_training_rewards(env, settings)

    if settings.overlap_sampling and count > 1:
        return DoubleBufferedEnvs(part(count // 2), part(count - count // 2))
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
    for each in (
        env.envs
        if isinstance(env, EnvLoop | DoubleBufferedEnvs)
        else []
        if inner is None
        else [inner]
    ):
        yield from _layers(each)
