"""Find the attributes of wrappers that belong to the current episode, by experiment.

Two copies of the wrappers play different histories, on scripted envs, and then the same episode.
In that episode each wrapper gets the same inputs, whatever the wrappers inside it have learnt.
An attribute that has forgotten its history by then is not worth saving, and would be wrong to load.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from evaluator.games.interface import FRAME_SHAPE, GameSource, StepResult
from procgen_kit.plugins.attributes import Attributes, AttributeSaver
from procgen_kit.plugins.descriptions import is_same
from procgen_kit.sampling.batched import BatchedEnv, own_layers
from procgen_kit.sampling.games import BlankSource

MakeEnv = Callable[[GameSource, int], BatchedEnv]
_Inputs = dict[tuple[int, str], deque[Any]]
"""What each wrapper's inner env returned in the common episode, by its index and the method."""
_Intercept = Callable[[deque[Any], Any], Any]


class _Script(NamedTuple):
    darkest_shade: int
    reward: float
    steps: int
    episode_ends: tuple[int, ...]


# The common episode's shade, reward and length lie between the histories', so that a minimum or a
# maximum still shows which history came before. It is longer than a frame stack.
_HISTORIES = _Script(0, 0.0, 5, (2,)), _Script(192, 10.0, 21, (14,))
_COMMON = _Script(96, 1.0, 12, (0, 11))


class AttributeRoles(NamedTuple):
    per_episode: set[str]
    """The attributes that no later episode depends on."""
    per_env: set[str]
    """The arrays and lists that have an entry for each env."""


class _Trace(NamedTuple):
    """One wrapper's attributes after its reset, after a history, and after the common episode."""

    kind: type
    start: Attributes
    middle: Attributes
    end: Attributes
    as_long_as_envs: set[str]


def attribute_roles(make_env: MakeEnv) -> dict[str, AttributeRoles]:
    """Return the roles by class name. This runs the wrappers, with whatever side effects."""
    inputs: _Inputs = defaultdict(deque)
    first = _play(make_env, _HISTORIES[0], 2, inputs, _record)
    second = _play(make_env, _HISTORIES[1], 2, inputs, _replay)
    wider = {trace.kind: trace for trace in _play(make_env, _HISTORIES[0], 3, inputs, _record)}
    forgotten: dict[type, list[set[str]]] = defaultdict(list)
    per_env = {}
    for one, other in zip(first, second, strict=True):
        forgotten[one.kind].append({name for name in one.end if _is_forgotten(name, one, other)})
        per_env[one.kind] = one.as_long_as_envs & wider[one.kind].as_long_as_envs
    return {
        kind.__name__: AttributeRoles(set.intersection(*names), per_env[kind])
        for kind, names in forgotten.items()
    }


def _is_forgotten(name: str, one: _Trace, other: _Trace) -> bool:
    value, middle = one.end[name], one.middle.get(name)
    was_overwritten = not is_same(middle, other.middle.get(name))
    was_reset = is_same(value, one.start.get(name)) and not is_same(value, middle)
    return is_same(value, other.end.get(name)) and (was_overwritten or was_reset)


def _play(
    make_env: MakeEnv, history: _Script, envs: int, inputs: _Inputs, intercept: _Intercept
) -> list[_Trace]:
    with closing(BlankSource()) as source:
        env = make_env(source, envs)
        savers = [AttributeSaver(layer) for layer in own_layers(env)]

        def describe() -> list[Attributes]:
            return copy.deepcopy([saver.describe(saver.plugin) for saver in savers])

        env.reset()
        snapshots = [describe()]
        _follow(history, env, source)
        snapshots.append(describe())
        for (index, saver), method in product(enumerate(savers), ("step", "reset")):
            if (inner := vars(saver.plugin).get("env")) is not None:
                _intercept_results(inner, method, partial(intercept, inputs[index, method]))
        _follow(_COMMON, env, source)
        snapshots.append(describe())
        return [
            _Trace(type(saver.plugin), start, middle, end, _as_long_as(envs, saver.plugin))
            for saver, start, middle, end in zip(savers, *snapshots, strict=True)
        ]


def _intercept_results(env: Any, method: str, change: Callable[[Any], Any]) -> None:
    original = getattr(env, method)
    setattr(env, method, lambda *arguments, **options: change(original(*arguments, **options)))


def _record(results: deque[Any], result: Any) -> Any:
    results.append(copy.deepcopy(result))
    return result


def _replay(results: deque[Any], result: Any) -> Any:
    return results.popleft() if results else result


def _follow(script: _Script, env: BatchedEnv, source: BlankSource) -> None:
    shade = script.darkest_shade
    rng = np.random.default_rng(shade)

    def result(count: int) -> StepResult:
        rewards = np.full(count, script.reward, np.float32)
        return StepResult(np.repeat(frame[None], count, 0), rewards, np.full(count, is_end))

    source.script = result
    for t in range(script.steps):
        frame = rng.integers(shade, shade + 64, FRAME_SHAPE, np.uint8)
        is_end = t in script.episode_ends
        env.step(rng.integers(int(env.action_space.n), size=env.num_envs))


def _as_long_as(envs: int, wrapper: Any) -> set[str]:
    return {name for name, value in vars(wrapper).items() if count_entries(value) == envs}


def count_entries(value: Any) -> int | None:
    """Return the length of a list, an array or a tensor."""
    dimensions = getattr(value, "ndim", 0)
    return len(value) if isinstance(value, list) or dimensions else None
