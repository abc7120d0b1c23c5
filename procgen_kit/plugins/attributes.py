"""Save the attributes of a plugin that training changes, and that its own `state_dict` leaves out.

Nothing is guessed. The plugin's state is loaded into a copy of it as it was constructed, and every
attribute in which that copy still differs is saved, or else refused.
"""

import copy
import hashlib
import pickle
import random
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
import tree

from evaluator.documents.errors import Failure
from evaluator.games.interface import Episode
from procgen_kit.plugins.source import defines, is_from_library

MAX_BYTES = 100 * 10**6
"""The limit on the arrays in one attribute, which every checkpoint would repeat."""

Attributes = dict[str, Any]
"""Descriptions of attributes, by name. A description is a number, a string, an array, a tensor, or
a tuple that begins with the kind of value that it describes."""

_CONTAINERS = {each.__name__: each for each in (list, tuple, set, frozenset, deque)}
_MAPPINGS = {each.__name__: each for each in (dict, Counter, OrderedDict)}
# Each run and rollout seeds its own generators.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_NOT_STATE = ("not state",)


class AttributeSaver:
    def __init__(
        self,
        plugin: Any,
        saved_by_kit: Iterable[Any] = (),
        ignored: Collection[str] = (),
        stand_ins: Mapping[str, Any] | None = None,
    ) -> None:
        """Call this before any state is loaded into `plugin`.

        `saved_by_kit` lists objects, and `ignored` names, that are not the plugin's own state.
        `stand_ins` replace attributes of the copy, so that loading it leaves the run alone.
        """
        self.plugin = plugin
        self.ignored = {*ignored, *transient_names(plugin)}
        self._shared = {id(each): each for each in (plugin, *saved_by_kit)}
        self._stand_ins = stand_ins or {}
        self._initial = copy.deepcopy(self.describe(plugin))
        self._fresh = self._copy(plugin)

    def changed(self) -> Attributes:
        """Describe the attributes that differ from those that the plugin was constructed with."""
        return _differences(self.describe(self.plugin), self._initial)

    def unsaved(self, kit_keys: Collection[str] = ()) -> Attributes:
        """Describe the attributes that the plugin's own `state_dict` would not bring back.

        A `state_dict` that adds nothing to the `kit_keys` of its base class says that none matter.
        """
        if not (unsaved := self.changed()):
            return {}
        fresh = self._copy(self._fresh)
        if defines(self.plugin, "state_dict"):
            state = self.plugin.state_dict()
            if isinstance(state, Mapping) and set(state) <= set(kit_keys):
                return {}
            fresh.load_state_dict(copy.deepcopy(state))
            unsaved = _differences(self.describe(self.plugin), self.describe(fresh))
        for name, description in unsaved.items():
            self._check_restores(fresh, name, description)
        return unsaved

    def describe(self, plugin: Any) -> Attributes:
        names = (name for name in vars(plugin) if name not in self.ignored)
        described = {name: self._describe(vars(plugin)[name], ()) for name in names}
        return {name: each for name, each in described.items() if each is not _NOT_STATE}

    def _copy(self, plugin: Any) -> Any:
        """Copy the plugin's state, and share all else. Its constructor may have side effects."""
        names = list(self.describe(plugin))  # This also finds what is to be shared.
        copied = object.__new__(type(plugin))
        memo = self._shared | {id(self.plugin): copied, id(plugin): copied}
        own = copy.deepcopy({name: vars(plugin)[name] for name in names}, memo)
        vars(copied).update({**vars(plugin), **own, **self._stand_ins})
        return copied

    def _check_restores(self, fresh: Any, name: str, description: Any) -> None:
        attribute = f"{type(self.plugin).__name__}.{name}"
        opt_out = (
            f'If it may start again, set TRANSIENT = ("{name}",) in the class (docs/plugins.md).'
        )
        if (size := sum(getattr(x, "nbytes", 0) for x in tree.flatten(description))) > MAX_BYTES:
            raise Failure(
                f"{attribute} holds {size / 1e6:,.0f} MB, and the kit saves at most "
                f"{MAX_BYTES / 1e6:.0f} MB of an attribute. Keep experience in a ReplayBuffer, or "
                f"save it in state_dict() and load_state_dict(state). {opt_out}"
            )
        with suppress(AttributeError, TypeError, KeyError, ValueError, RuntimeError):
            restore_attributes(fresh, {name: description})
            if is_same(self._describe(vars(fresh)[name], (id(fresh),)), description):
                return
        raise Failure(
            f"{attribute} changes in training, but the kit cannot restore it for a rollout or a "
            f"resume. Save it in state_dict() and load_state_dict(state). {opt_out}"
        )

    def _describe(self, value: Any, parents: tuple[int, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if id(value) in self._shared or id(value) in parents:
            return _NOT_STATE

        def each(items: Iterable[Any]) -> list[Any]:
            return [self._describe(item, (*parents, id(value))) for item in items]

        match value:
            case np.number() | np.bool_():
                return "numpy", value.dtype.str, value.item()
            case bytes():
                return "bytes", np.frombuffer(value, np.uint8)
            case np.ndarray() if not value.dtype.hasobject:
                return value
            case torch.Tensor():
                return "tensor", value.device.type, value.detach()
            case dict():
                return "dict", kind.__name__, each(value), each(value.values())
            case set() | frozenset():
                return kind.__name__, None, sorted(each(value), key=repr)
            case _ if kind in _CONTAINERS.values():
                return kind.__name__, getattr(value, "maxlen", None), each(value)
            case _ if _is_never_state(value):
                pass
            case _ if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
                return "state_dict", value.state_dict()
            case _ if _is_plain_class(kind) and hasattr(value, "__dict__"):
                names = [name for name in vars(value) if name not in transient_names(value)]
                fields = dict(zip(names, each(map(vars(value).get, names)), strict=True))
                return "object", kind.__module__, kind.__qualname__, fields
            case _:
                with suppress(Exception):  # A file, a lock or a connection cannot be pickled.
                    return "other", hashlib.sha256(pickle.dumps(value)).hexdigest()
        self._shared[id(value)] = value
        return _NOT_STATE


def transient_names(plugin: Any) -> set[str]:
    """Return the attributes that the plugin's classes list as `TRANSIENT`."""
    lists = (vars(base).get("TRANSIENT", ()) for base in type(plugin).__mro__)
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _is_never_state(value: Any) -> bool:
    """Envs, spaces, generators, functions, and the kit's and Ray's own objects."""
    kind = type(value)
    if kind is Episode:
        return False
    is_code = isinstance(value, type | types.ModuleType | types.FunctionType | types.MethodType)
    if is_code or isinstance(value, _GENERATORS) or ".spaces." in kind.__module__:
        return True
    if hasattr(kind, "reset") and hasattr(kind, "step") and hasattr(value, "observation_space"):
        return True
    is_ours = kind.__module__.partition(".")[0] in ("procgen_kit", "evaluator", "ray")
    return is_ours and not isinstance(value, torch.optim.Optimizer | torch.nn.Module)


def _is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes, as one of a user's own class is."""
    if kind in (types.SimpleNamespace, Episode) or kind.__name__ == "RunningMeanStd":
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    in_python = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    is_installed = in_python or "-packages/" in file or is_from_library(kind)
    return not is_installed and not issubclass(kind, tuple | Enum)


def _differences(now: Attributes, before: Attributes) -> Attributes:
    return {k: v for k, v in now.items() if k not in before or not is_same(v, before[k])}


def is_same(first: Any, second: Any) -> bool:
    """Whether two descriptions, or two results of `state_dict`, are exactly equal."""
    match first, second:
        case Mapping(), Mapping():
            return first.keys() == second.keys() and all(
                is_same(first[k], second[k]) for k in first
            )
        case list() | tuple(), list() | tuple():
            return len(first) == len(second) and all(map(is_same, first, second))
        case torch.Tensor(), torch.Tensor():
            alike = (first.shape, first.dtype) == (second.shape, second.dtype)
            return alike and torch.allclose(first.cpu(), second.cpu(), 0, 0, equal_nan=True)
        case np.ndarray(), np.ndarray():
            return first.shape == second.shape and first.tobytes() == second.tobytes()
        case float(), float():
            return first.hex() == second.hex()
    return type(first) is type(second) and bool(first == second)


def restore_attributes(plugin: Any, saved: Attributes, envs: tuple[int, int] = (1, 1)) -> None:
    """Set `plugin`'s attributes. `envs` is the number of envs that it had then, and has now.

    An array or a list with one entry for each env is repeated, or cut, to suit the new number.
    """
    for name, description in copy.deepcopy(saved).items():
        if name not in transient_names(plugin):
            vars(plugin)[name] = _restored(vars(plugin).get(name), description, envs)


def _restored(current: Any, description: Any, envs: tuple[int, int]) -> Any:
    """Return the described value. Reuse `current` where other objects may refer to it."""
    match description:
        case np.ndarray():
            return _for_envs(description, current, envs)
        case ("not state",):
            return current
        case "numpy", dtype, number:
            return np.dtype(dtype).type(number)
        case "bytes", array:
            return array.tobytes()
        case "tensor", device, tensor:
            tensor = _for_envs(tensor, current, envs)
            if not isinstance(current, torch.Tensor):
                return tensor.to(device if torch.cuda.is_initialized() else "cpu")
            if current.shape != tensor.shape or not current.requires_grad or not current.is_leaf:
                return tensor.to(current.device)
            current.data.copy_(tensor)  # An optimiser may hold it.
            return current
        case "state_dict", state:
            current.load_state_dict(state)
            return current
        case "dict", kind, keys, values:
            before = current if isinstance(current, dict) else _MAPPINGS.get(kind, dict)()
            mapping = copy.copy(before)
            mapping.clear()
            for key, value in zip((_restored(None, k, envs) for k in keys), values, strict=True):
                # Indexing a `defaultdict` makes a new value of the right type.
                old = before[key] if key in before or hasattr(before, "__missing__") else None
                mapping[key] = _restored(old, value, envs)
            return mapping
        case "object", module, name, fields:
            if type(current).__qualname__ != name:
                kind = vars(sys.modules[module])[name]
                current = object.__new__(kind) if _is_plain_class(kind) else None
            for key, value in fields.items():
                vars(current)[key] = _restored(vars(current).get(key), value, envs)
            return current
        case kind, maxlen, items:
            old_items = list(current) if isinstance(current, list | tuple | deque) else []
            if (len(items), len(old_items)) == envs:
                items = [copy.deepcopy(items[i % len(items)]) for i in range(len(old_items))]
            old_items += [None] * (len(items) - len(old_items))
            new = [_restored(old, item, envs) for old, item in zip(old_items, items, strict=False)]
            return deque(new, maxlen) if kind == "deque" else _CONTAINERS[kind](new)
        case tuple():
            raise TypeError("an object of a library cannot be restored")
    return description


def _for_envs(saved: Any, current: Any, envs: tuple[int, int]) -> Any:
    for axis, sizes in enumerate(zip(saved.shape, getattr(current, "shape", ()), strict=False)):
        if sizes == envs and envs[0] != envs[1]:
            saved = saved[(*[slice(None)] * axis, np.arange(envs[1]) % envs[0])]
    return saved
