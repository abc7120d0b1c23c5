"""Plugins from 2020: what is made to work as it did, and what to write in place of the rest."""

import ast
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluator.games.library import import_quietly
from procgen_kit.plugins.scan import imported_names, syntax_nodes

_OWN_POLICY = "Subclass BatchedAlgorithm, as algorithms/batched_ppo.py does (docs/from-2020.md)."
_REPLACEMENTS = {
    "build_trainer": f"build_trainer has left RLlib. {_OWN_POLICY}",
    "ray.rllib.agents.callbacks": "ray.rllib.agents.callbacks has left RLlib. Subclass "
    "procgen_kit.runs.callbacks.Callbacks, as algorithms/example_callbacks.py does.",
    "ray.rllib.agents": f"ray.rllib.agents is now ray.rllib.algorithms. {_OWN_POLICY}",
}


def gone_imports(path: Path) -> Iterator[tuple[int, str]]:
    """The line of each import of something that RLlib no longer has, and what to do."""
    for node in syntax_nodes(path):
        names = [f".{name}." for name in imported_names(node)]
        for gone, advice in _REPLACEMENTS.items():
            if any(f".{gone}." in name for name in names):
                yield getattr(node, "lineno", 1), advice
                break


def old_try_import_tf(path: Path) -> Iterator[tuple[int, str]]:
    """It still imports, and fails only when a network is built. So it is looked for beforehand."""
    found = syntax_nodes(path)
    used = {getattr(node.value, "id", "") for node in found if isinstance(node, ast.Attribute)}
    for node in found:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(function)) if name in used:
                if ast.unparse(function).endswith("try_import_tf"):
                    advice = f"Write `import tensorflow as {name}` in its place."
                    yield node.lineno, f"try_import_tf() now returns three values. {advice}"


def register_custom_algorithms() -> None:
    """Those of `algorithms/registry.py`, if it is imported: names, and what gives each class."""
    from ray.tune.registry import register_trainable

    table = getattr(sys.modules.get("algorithms.registry"), "CUSTOM_ALGORITHMS", {})
    for name, entry in table.items():
        try:
            register_trainable(name, entry if isinstance(entry, type) else entry())
        except ImportError:  # The file that it imports is reported by itself.
            continue


@functools.cache
def restore_gym() -> None:
    """gym 0.26's base wrappers insist on five values a step. Let them pass on four too."""
    gym = import_quietly("gym")

    def reset(self: Any, shown: Any, **how: Any) -> Any:
        match self.env.reset(**how):
            case tuple((observation, dict() as info)):
                return shown(observation), info
            case observation:
                return shown(observation)

    def observe(self: Any, action: Any) -> tuple[Any, ...]:
        observation, *rest = self.env.step(action)
        return self.observation(observation), *rest

    def reward(self: Any, action: Any) -> tuple[Any, ...]:
        observation, given, *rest = self.env.step(action)
        return observation, self.reward(given), *rest

    def stacked(self: Any, frame: Any, times: int) -> Any:
        self.frames.extend([frame] * times)
        return self.observation(None)

    def stack(self: Any, action: Any) -> tuple[Any, ...]:
        frame, *rest = self.env.step(action)
        return stacked(self, frame, 1), *rest

    gym.ObservationWrapper.step, gym.RewardWrapper.step = observe, reward
    gym.ObservationWrapper.reset = lambda self, **how: reset(self, self.observation, **how)
    gym.wrappers.FrameStack.step = stack
    gym.wrappers.FrameStack.reset = lambda self, **how: reset(
        self, lambda frame: stacked(self, frame, self.num_stack), **how
    )
