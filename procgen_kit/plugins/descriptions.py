"""Describe a plugin's value in terms that a checkpoint can hold, and rebuild it from those.

A description is a number, a string, an array, or a tuple that begins with the kind of value.
"""

import copy
import hashlib
import operator
import pickle
import random
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np
import torch

from evaluator.games.interface import Episode
from procgen_kit.plugins.source import is_from_library

NOT_STATE = ("not state",)
_CONTAINERS = {each.__name__: each for each in (list, tuple, set, frozenset, deque)}
_MAPPINGS = {each.__name__: each for each in (dict, Counter, OrderedDict)}
# Each run and rollout seeds its own generators.
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_MAX_BYTES_AS_TEXT = 4096  # An array is a file of its own in a checkpoint, too slow for a key.


def describe(value: Any, shared: dict[int, Any], parents: tuple[int, ...] = ()) -> Any:
    """`shared` holds, by id, objects that are not the plugin's state. More are added as found."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if id(value) in shared or id(value) in parents:
        return NOT_STATE

    def each(items: Iterable[Any]) -> list[Any]:
        path = (*parents, id(value))
        return [describe(item, shared, path) for item in items]

    match value:
        case bytes() if len(value) <= _MAX_BYTES_AS_TEXT:
            return "hex", value.hex()
        case bytes():
            return "bytes", np.frombuffer(value, np.uint8)
        case np.number() | np.bool_():
            return "numpy", value.dtype.str, value.item()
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
        case Enum():
            return "enum", kind.__module__, kind.__qualname__, value.name
        case tuple() if hasattr(kind, "_make"):
            return "namedtuple", kind.__module__, kind.__qualname__, each(value)
        case _ if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return "state_dict", value.state_dict()
        case _ if is_plain_class(kind) and hasattr(value, "__dict__"):
            names = [name for name in vars(value) if name not in transient_names(value)]
            fields = dict(zip(names, each(map(vars(value).get, names)), strict=True))
            return "object", kind.__module__, kind.__qualname__, fields
        case _:
            with suppress(Exception):  # A file, a lock or a connection cannot be pickled.
                return "other", hashlib.sha256(pickle.dumps(value)).hexdigest()
    shared[id(value)] = value
    return NOT_STATE


def transient_names(plugin: Any) -> set[str]:
    """Return the attributes that the plugin's classes list as `TRANSIENT`."""
    lists = (vars(base).get("TRANSIENT", ()) for base in type(plugin).__mro__)
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def _is_never_state(value: Any) -> bool:
    """Envs, spaces, generators, functions, and the kit's and Ray's own objects."""
    kind = type(value)
    if _is_plain_library_class(kind):
        return False
    is_code = isinstance(value, type | types.ModuleType | types.FunctionType | types.MethodType)
    if is_code or isinstance(value, _GENERATORS) or ".spaces." in kind.__module__:
        return True
    if hasattr(kind, "reset") and hasattr(kind, "step") and hasattr(value, "observation_space"):
        return True
    is_ours = kind.__module__.partition(".")[0] in ("procgen_kit", "evaluator", "ray")
    return is_ours and not isinstance(value, torch.optim.Optimizer | torch.nn.Module)


def is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its attributes, as one of a user's own class is."""
    if _is_plain_library_class(kind):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    in_python = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    is_installed = in_python or "-packages/" in file or is_from_library(kind)
    return not is_installed and not issubclass(kind, tuple | Enum)


def _is_plain_library_class(kind: type) -> bool:
    is_normaliser = kind.__name__ == "RunningMeanStd" or kind.__module__ == "ray.rllib.utils.filter"
    return is_normaliser or kind in (types.SimpleNamespace, Episode)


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


def restored(current: Any, description: Any, envs: tuple[int, int]) -> Any:
    """Return the described value. Reuse `current` where other objects may refer to it.

    `envs` is the number of envs that the plugin had then, and has now. An array or a list with
    one entry for each env is repeated, or cut, to suit the new number.
    """
    match description:
        case np.ndarray():
            return _resized(description, current, envs)
        case ("not state",):
            return current
        case "numpy", dtype, number:
            return np.dtype(dtype).type(number)
        case "in place", inner:
            return _filled(current, restored(current, inner, envs))
        case "hex", text:
            return bytes.fromhex(text)
        case "enum", module, name, member:
            return _class_named(module, name, Enum)[member]
        case "namedtuple", module, name, items:
            return _class_named(module, name, tuple)._make(restored(None, x, envs) for x in items)
        case "bytes", array:
            return array.tobytes()
        case "tensor", device, tensor:
            tensor = _resized(tensor, current, envs)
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
            for key, value in zip((restored(None, k, envs) for k in keys), values, strict=True):
                # Indexing a `defaultdict` makes a new value of the right type.
                old = before[key] if key in before or hasattr(before, "__missing__") else None
                mapping[key] = restored(old, value, envs)
            return mapping
        case "object", module, name, fields:
            if type(current).__qualname__ != name:
                kind = _class_named(module, name, object)
                current = object.__new__(kind) if is_plain_class(kind) else None
            for key, value in fields.items():
                vars(current)[key] = restored(vars(current).get(key), value, envs)
            return current
        case kind, maxlen, items:
            old_items = list(current) if isinstance(current, list | tuple | deque) else []
            if (len(items), len(old_items)) == envs:
                items = [copy.deepcopy(items[i % len(items)]) for i in range(len(old_items))]
            old_items += [None] * (len(items) - len(old_items))
            new = [restored(old, item, envs) for old, item in zip(old_items, items, strict=False)]
            return deque(new, maxlen) if kind == "deque" else _CONTAINERS[kind](new)
        case tuple():
            raise TypeError("an object of a library cannot be restored")
    return description


def _class_named(module: str, name: str, base: type) -> Any:
    kind = operator.attrgetter(name)(sys.modules[module])
    if not issubclass(kind, base):
        raise TypeError(f"{name} is not a subclass of {base.__name__}")
    return kind


def _filled(current: Any, new: Any) -> Any:
    """Give `current` the contents of `new` and return it, if the two are of a kind."""
    match current, new:
        case np.ndarray(), np.ndarray() if (current.shape, current.dtype) == (new.shape, new.dtype):
            current[...] = new
        case (dict(), dict()) | (set(), set()):
            current.clear()
            current.update(new)
        case (list(), list()) | (deque(), deque()):
            current.clear()
            current.extend(new)
        case _:
            return new
    return current


def _resized(saved: Any, current: Any, envs: tuple[int, int]) -> Any:
    for axis, sizes in enumerate(zip(saved.shape, getattr(current, "shape", ()), strict=False)):
        if sizes == envs and envs[0] != envs[1]:
            saved = saved[(*[slice(None)] * axis, np.arange(envs[1]) % envs[0])]
    return saved
