"""Save the attributes of a plugin that training changes, and that its own `state_dict` leaves out.

Nothing is guessed. The plugin's state is loaded into a copy of it as it was constructed, and every
attribute in which that copy still differs is saved, or else refused.
"""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import tree

from procgen_kit.notes import note_once
from procgen_kit.plugins.descriptions import (
    NOT_STATE,
    describe,
    is_plain_class,
    is_same,
    restored,
    transient_names,
)
from procgen_kit.plugins.source import defines, is_from_library

MAX_BYTES = 100 * 10**6
"""The limit on the arrays in one attribute, which every checkpoint would repeat."""

Attributes = dict[str, Any]
"""Descriptions of attributes, by name."""
_MUTABLE = (dict, list, set, deque, np.ndarray)


class NotSaved(str):
    """Stands in a checkpoint for an attribute that it cannot hold, and says why. The run's loop
    writes that checkpoint, so that the weights are kept, and then stops with this as its error."""


class AttributeSaver:
    def __init__(
        self,
        plugin: Any,
        saved_by_kit: Iterable[Any] = (),
        ignored: Collection[str] = (),
        stand_ins: Mapping[str, Any] | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        """Call this before any state is loaded into `plugin`.

        `saved_by_kit` lists objects, and `ignored` names, that are not the plugin's own state.
        `stand_ins` replace attributes of the copy, so that loading it leaves the run alone.
        `only`, if given, names all the attributes that may be state.
        """
        self.plugin = plugin
        self.ignored = {*ignored, *transient_names(plugin)}
        self._shared = {id(each): each for each in (plugin, *saved_by_kit)}
        self._only = only
        self._stand_ins = stand_ins or {}
        self._initial_objects = dict(vars(plugin))
        self._initial = copy.deepcopy(self.describe(plugin))
        self._fresh = self._copy(plugin)

    def changed(self) -> Attributes:
        """Describe the attributes that differ from those that the plugin was constructed with."""
        return _differences(self.describe(self.plugin), self._initial)

    def left_out(self, kit_keys: Collection[str] = ()) -> Attributes:
        """Describe the attributes that the plugin's own `state_dict` would not bring back.

        A `state_dict` that adds nothing to the `kit_keys` of its base class says that none matter.
        """
        if not (changed := self.changed()) or not defines(self.plugin, "state_dict"):
            return changed
        state = self.plugin.state_dict()
        if isinstance(state, Mapping) and set(state) <= set(kit_keys):
            return {}
        fresh = self._copy(self._fresh)
        fresh.load_state_dict(copy.deepcopy(state))
        return _differences(self.describe(self.plugin), self.describe(fresh))

    def unsaved(self, kit_keys: Collection[str] = ()) -> Attributes:
        """Return the attributes that are `left_out`, as a checkpoint is to hold them."""
        return {name: self._checked(name, each) for name, each in self.left_out(kit_keys).items()}

    def describe(self, plugin: Any) -> Attributes:
        names = [name for name in vars(plugin) if name not in self.ignored]
        names = [name for name in names if not _is_class_container(plugin, name)]
        if self._only is not None:
            names = [name for name in names if name in self._only]
        described = {name: describe(vars(plugin)[name], self._shared) for name in names}
        return {name: each for name, each in described.items() if each is not NOT_STATE}

    def _copy(self, plugin: Any) -> Any:
        """Copy the plugin's state, and share all else. Its constructor may have side effects."""
        names = list(self.describe(plugin))  # This also finds what is to be shared.
        copied = object.__new__(type(plugin))
        memo = self._shared | {id(self.plugin): copied, id(plugin): copied}
        own = copy.deepcopy({name: vars(plugin)[name] for name in names}, memo)
        vars(copied).update({**vars(plugin), **own, **self._stand_ins})
        return copied

    def _checked(self, name: str, description: Any) -> Any:
        if (size := sum(getattr(x, "nbytes", 0) for x in tree.flatten(description))) > MAX_BYTES:
            problem = (
                f"holds {size / 1e6:,.0f} MB, and the kit saves at most {MAX_BYTES / 1e6:.0f} MB "
                "of an attribute. Keep experience in a ReplayBuffer."
            )
            return not_saved(self.plugin, name, problem)
        value = vars(self.plugin)[name]
        is_mutable = isinstance(value, _MUTABLE)
        # Another object may hold the same container, as several envs' wrappers may share a table.
        in_place = is_mutable and value is self._initial_objects.get(name)
        with suppress(AttributeError, TypeError, KeyError, ValueError, RuntimeError):
            fresh = self._copy(self._fresh)
            restore_attributes(fresh, {name: description})
            if is_same(describe(vars(fresh)[name], self._shared, (id(fresh),)), description):
                return ("in place", description) if in_place else description
        problem = "changes in training, but the kit cannot restore it for a rollout or a resume."
        return not_saved(self.plugin, name, problem)


def not_saved(plugin: Any, name: str, problem: str) -> tuple[str, NotSaved]:
    return "not saved", NotSaved(
        f"{type(plugin).__name__}.{name} {problem} Save it in state_dict() and "
        f'load_state_dict(state) or, if it may start again, set TRANSIENT = ("{name}",) in the '
        "class (docs/plugins.md)."
    )


def _is_class_container(plugin: Any, name: str) -> bool:
    """`self.log += [...]` gives a class's list a second name. It still belongs to the class."""
    value = vars(plugin)[name]
    return isinstance(value, _MUTABLE) and value is getattr(type(plugin), name, None)


def _differences(now: Attributes, before: Attributes) -> Attributes:
    return {k: v for k, v in now.items() if k not in before or not is_same(v, before[k])}


def restore_attributes(plugin: Any, saved: Attributes, envs: tuple[int, int] = (1, 1)) -> None:
    """Set `plugin`'s attributes. `envs` is the number of envs that it had then, and has now."""
    for name, description in copy.deepcopy(saved).items():
        match description:
            case _ if name in transient_names(plugin):
                pass
            case "not saved", _:
                note_once(f"{type(plugin).__name__}.{name} could not be saved, and starts fresh.")
            case _:
                vars(plugin)[name] = restored(vars(plugin).get(name), description, envs)


def module_attributes(model: torch.nn.Module) -> dict[str, set[str]]:
    """Name the attributes that may be state, in each module of the user's own classes.

    Call this on a new model: what a forward pass adds, or puts in place of None, is an activation.
    """
    return {
        name: {key for key, value in vars(module).items() if key != "training" and _is_data(value)}
        for name, module in model.named_modules()
        if not is_from_library(type(module))
    }


def _is_data(value: Any) -> bool:
    return isinstance(value, int | float | np.ndarray | torch.Tensor) or is_plain_class(type(value))
