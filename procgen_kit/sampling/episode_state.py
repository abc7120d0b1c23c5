"""Find the attributes of wrappers that belong to the current episode, by experiment.

Two copies of the wrappers play different histories, on scripted envs, and then the same episode.
An attribute that has forgotten its history by then is not worth saving, and would be wrong to load.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, redirect_stdout

import numpy as np

from evaluator.games.interface import FRAME_SHAPE, GameSource, StepResult
from procgen_kit.learning.seeds import generator_states, load_generator_states
from procgen_kit.plugins.attributes import Attributes, AttributeSaver, is_same
from procgen_kit.sampling.batched import BatchedEnv, own_layers
from procgen_kit.sampling.games import BlankSource

MakeEnv = Callable[[GameSource, int], BatchedEnv]

_ENVS = 2
_HISTORY_STEPS = 7
_COMMON_STEPS = 11  # More than a frame stack holds, even if it is not cleared at an episode's end.
# The darkest shade and the reward. The common episode's lie between the histories', so that a
# minimum or a maximum still shows which history came before.
_HISTORIES = (0, 0.0), (192, 10.0)
_COMMON = 96, 1.0


def episode_attributes(make_env: MakeEnv) -> dict[type, set[str]]:
    """Return the names of each wrapper class's attributes that no later episode depends on."""
    generators = generator_states()
    with redirect_stdout(None):
        (kinds, *first), (_, *second) = (_play(make_env, history) for history in _HISTORIES)
    load_generator_states(generators)

    forgotten: dict[type, list[set[str]]] = defaultdict(list)
    layers = zip(kinds, *first, *second, strict=True)
    for kind, start, middle, end, _, other_middle, other_end in layers:
        names = set()
        for name, value in end.items():
            was_overwritten = not is_same(middle.get(name), other_middle.get(name))
            was_reset = is_same(value, start.get(name)) and not is_same(value, middle.get(name))
            if is_same(value, other_end.get(name)) and (was_overwritten or was_reset):
                names.add(name)
        forgotten[kind].append(names)
    return {kind: set.intersection(*names) for kind, names in forgotten.items()}


def _play(
    make_env: MakeEnv, history: tuple[int, float]
) -> tuple[list[type], list[Attributes], list[Attributes], list[Attributes]]:
    """Return the wrappers' classes, and their attributes before, in and after the history."""
    with closing(BlankSource()) as source:
        env = make_env(source, _ENVS)
        savers = [AttributeSaver(layer) for layer in own_layers(env)]

        def describe() -> list[Attributes]:
            return copy.deepcopy([saver.describe(saver.plugin) for saver in savers])

        def step(shade: int, reward: float, seed: int, is_end: bool = False) -> None:
            rng = np.random.default_rng([shade, seed])
            frame = rng.integers(shade, shade + 64, FRAME_SHAPE, np.uint8)
            source.script = lambda count: StepResult(
                np.repeat(frame[None], count, 0),
                np.full(count, reward, np.float32),
                np.full(count, is_end),
            )
            env.step(rng.integers(int(env.action_space.n), size=_ENVS))

        env.reset()
        start = describe()
        for t in range(_HISTORY_STEPS):
            step(*history, t)
        middle = describe()
        for t in range(_COMMON_STEPS + 1):
            step(*_COMMON, t, is_end=t in (0, _COMMON_STEPS))
        return [type(saver.plugin) for saver in savers], start, middle, describe()
