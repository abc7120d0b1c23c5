"""Notice the attributes of a plugin that change in training, but are in no checkpoint."""

import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

from procgen_kit.plugins.source import assigned_attributes, defines, names_used


def _unsaved_attributes(plugin: Any) -> list[str]:
    """Name the attributes that the plugin's constructor or class set, and `state_dict` omits."""
    existing = {name for owner in (plugin, *type(plugin).__mro__) for name in vars(owner)}
    names = assigned_attributes(plugin) & existing
    if not defines(plugin, "state_dict"):
        return sorted(names)
    saved = names & names_used(plugin, "state_dict")
    if saved and not defines(plugin, "load_state_dict"):
        print(
            f"Note: {type(plugin).__name__} has state_dict() but no load_state_dict(state), so a "
            f"rollout or a resume does not restore {', '.join(sorted(saved))}. Add that method."
        )
    # A `state_dict` that names no attribute either saves them all, or says that none need last.
    return sorted(names - saved) if saved else []


class UnsavedState:
    """Compares plugins' attributes with the values that their constructors gave them.

    It looks for what may have been learnt: numbers, float arrays, tables, networks and optimisers.
    Frames, lists and arrays with a row for each env are taken to belong to the current episode.
    """

    def __init__(self, plugins: Iterable[Any], num_envs: int, saved: Collection[Any] = ()) -> None:
        """`saved` holds the objects that the kit saves by itself."""
        self._num_envs = num_envs
        self._saved = set(map(id, saved))
        self._first = [
            (plugin, name, self._summary(getattr(plugin, name)))
            for plugin in plugins
            for name in _unsaved_attributes(plugin)
        ]

    def report(self) -> None:
        """Print a note for each attribute that has changed, the first time that it is seen."""
        unchanged = []
        for plugin, name, first in self._first:
            if self._summary(getattr(plugin, name, None)) == first:
                unchanged.append((plugin, name, first))
                continue
            fix = "add it to state_dict() and load_state_dict() (docs/plugins.md)"
            if isinstance(getattr(plugin, name, None), torch.optim.Optimizer):
                fix = f"create it in the policy's optimizer() and return it, or {fix}"
            print(
                f"Note: {type(plugin).__name__}.{name} changes in training, but is in no "
                "checkpoint, so it starts again in a rollout or after a resume. To keep it, "
                f"{fix}."
            )
        self._first = unchanged

    def _summary(self, value: Any, nested: bool = False) -> str:
        """Return text that changes when `value` does, or "" if `value` is not of interest."""
        if id(value) in self._saved or isinstance(value, bool):
            return ""
        match value:
            case numbers.Real():
                return repr(value)
            case np.ndarray() | torch.Tensor():
                per_episode = value.shape[:1] == (self._num_envs,) or "int8" in str(value.dtype)
                return "" if per_episode else repr(value.sum())
            case _ if nested:
                return ""
            case torch.nn.Module():
                tensors = [*value.parameters(), *value.buffers()]
                return "".join(repr(x.sum().item()) for x in tensors if id(x) not in self._saved)
            case torch.optim.Optimizer():
                return repr(len(value.state))
            case dict() | set():
                return repr(len(value))
            case _ if not hasattr(value, "observation_space"):  # Not the wrapped env.
                fields = getattr(value, "__dict__", {}).values()
                return "".join(self._summary(each, nested=True) for each in fields)
        return ""
