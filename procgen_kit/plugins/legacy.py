"""Support for 2020's algorithms and `gym` wrappers. aliases.py has the names that have moved."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evaluator.games.library import import_quietly
from procgen_kit.plugins.aliases import has_alias
from procgen_kit.plugins.scan import imported_names, syntax_nodes

_PORT_HINT = "Subclass BatchedAlgorithm, as algorithms/batched_ppo.py does (docs/from-2020.md)."
_REPLACEMENTS = {
    "build_trainer": f"build_trainer was removed from RLlib. {_PORT_HINT}",
    "ray.rllib.agents.callbacks": "ray.rllib.agents.callbacks was removed. Subclass "
    "procgen_kit.runs.callbacks.Callbacks, as algorithms/example_callbacks.py does.",
    "ray.rllib.agents": f"ray.rllib.agents is now ray.rllib.algorithms. {_PORT_HINT}",
}


def removed_imports(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and porting advice for each import of a removed RLlib API."""
    for node in syntax_nodes(path):
        names = [f".{name}." for name in imported_names(node) if not has_alias(name)]
        for removed, advice in _REPLACEMENTS.items():
            if any(f".{removed}." in name for name in names):
                yield getattr(node, "lineno", 1), advice
                break


def register_custom_algorithms() -> None:
    """Register the 2020-style `CUSTOM_ALGORITHMS` of `algorithms/registry.py`, if imported."""
    from ray.tune.registry import register_trainable

    algorithms = getattr(sys.modules.get("algorithms.registry"), "CUSTOM_ALGORITHMS", {})
    for name, entry in algorithms.items():
        try:
            register_trainable(name, entry if isinstance(entry, type) else entry())
        except ImportError:  # The file that fails to import is reported separately.
            continue


@functools.cache
def patch_gym() -> None:
    """Patch gym 0.26's base wrappers to also accept the old API, where `step` returns 4 values."""
    gym = import_quietly("gym")

    def reset(self: Any, transform: Any, **kwargs: Any) -> Any:
        match self.env.reset(**kwargs):
            case tuple((observation, dict() as info)):
                return transform(observation), info
            case observation:
                return transform(observation)

    def step_observation(self: Any, action: Any) -> tuple[Any, ...]:
        observation, *rest = self.env.step(action)
        return self.observation(observation), *rest

    def step_reward(self: Any, action: Any) -> tuple[Any, ...]:
        observation, raw, *rest = self.env.step(action)
        return observation, self.reward(raw), *rest

    def push_frame(self: Any, frame: Any, times: int) -> Any:
        self.frames.extend([frame] * times)
        return self.observation(None)

    def step_stack(self: Any, action: Any) -> tuple[Any, ...]:
        frame, *rest = self.env.step(action)
        return push_frame(self, frame, 1), *rest

    gym.ObservationWrapper.step = step_observation
    gym.RewardWrapper.step = step_reward
    gym.ObservationWrapper.reset = lambda self, **kwargs: reset(self, self.observation, **kwargs)
    gym.wrappers.FrameStack.step = step_stack
    gym.wrappers.FrameStack.reset = lambda self, **kwargs: reset(
        self, lambda frame: push_frame(self, frame, self.num_stack), **kwargs
    )
