"""Names that plugins used in 2020, and that RLlib, TensorFlow, NumPy or Procgen no longer offers.

Each plugin file is parsed just before it is imported, and only the names that it uses are defined.
"""

import ast
import functools
import importlib
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from evaluator.games import library
from evaluator.rules.ranges import GAMES
from procgen_kit.plugins.scan import PLUGIN_FOLDERS, imported_names, syntax_nodes

# Under `ray.rllib`: each old module, its successor, and the names that changed on the way.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "agents.dqn.distributional_q_tf_model": ("algorithms.dqn.distributional_q_tf_model", {}),
    "agents.dqn.dqn_torch_model": ("algorithms.dqn.dqn_torch_model", {}),
    "models.tf.fcnet_v2": ("models.tf.fcnet", {}),
    "models.tf.visionnet_v1": ("models.utils", {"_get_filter_config": "get_filter_config"}),
    "models.tf.visionnet_v2": ("models.tf.visionnet", {}),
    "models.tf.recurrent_tf_modelv2": (
        "models.tf.recurrent_net",
        {"RecurrentTFModelV2": "RecurrentNetwork"},
    ),
    "models.torch.recurrent_torch_model": (
        "models.torch.recurrent_net",
        {"RecurrentTorchModel": "RecurrentNetwork"},
    ),
    "utils.tf_ops": ("utils.tf_utils", {}),
    "utils.torch_ops": ("utils.torch_utils", {}),
}
_NUMPY_TYPES = {"float": float, "int": int, "object": object}


class _Finder:
    """An import hook that finds no module, but prepares for the plugin that is being imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in PLUGIN_FOLDERS:
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin:
                for define in _needed_by(Path(spec.origin)):
                    define()
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder)


def has_alias(imported: str) -> bool:
    """Whether the dotted name `imported` is, or is in, one of RLlib's moved modules."""
    return any(_is_within(imported, f"ray.rllib.{old}") for old in _MOVED)


def _needed_by(path: Path) -> Iterator[Callable[[], None]]:
    nodes = syntax_nodes(path)
    imports = [name for node in nodes for name in imported_names(node)]
    definitions: dict[str, Callable[[], None]] = {
        **{f"ray.rllib.{old}": functools.partial(_moved_module, old) for old in _MOVED},
        "ray.rllib.env.atari_wrappers": _atari_wrappers,
        "ray.rllib.utils.framework.get_activation_fn": _activation_fn,
        "procgen": _procgen,
    }
    for old, define in definitions.items():
        if any(_is_within(name, old) for name in imports):
            yield define
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    if "value" in attributes and attributes & {"shape", "get_shape"}:
        yield _shape_values
    for node in nodes:
        match node:
            case ast.Assign([ast.Name()], ast.Call(function)):
                if ast.unparse(function).endswith("try_import_tf"):
                    yield _try_import_tf
            case ast.Attribute(ast.Name("np" | "numpy"), name) if name in _NUMPY_TYPES:
                yield functools.partial(setattr, np, name, _NUMPY_TYPES[name])


def _is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def _define_module(name: str, **contents: Any) -> ModuleType:
    """Return the module `name` with `contents` added. Create it and its packages if need be."""
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__path__, module.__spec__ = [], ModuleSpec(name, None, is_package=True)
        package, _, last = name.rpartition(".")
        if package:
            try:
                parent = importlib.import_module(package)
            except ModuleNotFoundError:
                parent = _define_module(package)
            setattr(parent, last, module)
    vars(sys.modules[name]).update(contents)
    return sys.modules[name]


def _moved_module(old: str) -> None:
    new, renamed = _MOVED[old]
    names = vars(importlib.import_module(f"ray.rllib.{new}"))
    public = {name: value for name, value in names.items() if not name.startswith("__")}
    _define_module(f"ray.rllib.{old}", **public, **{a: names[b] for a, b in renamed.items()})


def _activation_fn() -> None:
    function = importlib.import_module("ray.rllib.models.utils").get_activation_fn
    _define_module("ray.rllib.utils.framework", get_activation_fn=function)


def _procgen() -> None:
    """Make the engine importable. Under the judge, a stand-in has the games' names and no more."""
    if not library.under_judge():
        library.load()
        return

    def missing(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: library.load()  # Which explains the refusal.

    _define_module("procgen", __getattr__=missing)
    _define_module("procgen.env", ENV_NAMES=list(GAMES), __getattr__=missing)


@functools.cache
def _atari_wrappers() -> None:
    """Define `FrameStack` for the old `gym` API. RLlib's now accepts only Gymnasium envs."""
    gym = library.import_quietly("gym")

    class FrameStack(gym.Wrapper):  # type: ignore[name-defined]
        """Concatenates the last `k` frames along the channel axis."""

        def __init__(self, env: Any, k: int) -> None:
            super().__init__(env)
            self.k, self.frames = k, deque[Any](maxlen=k)
            space = env.observation_space
            low, high = (np.concatenate([each] * k, -1) for each in (space.low, space.high))
            self.observation_space = gym.spaces.Box(low, high, dtype=space.dtype)

        def reset(self, **keywords: Any) -> Any:
            self.frames.extend([self.env.reset(**keywords)] * self.k)
            return np.concatenate(self.frames, -1)

        def step(self, action: int) -> tuple[Any, ...]:
            frame, reward, done, info = self.env.step(action)
            self.frames.append(frame)
            return np.concatenate(self.frames, -1), reward, done, info

    _define_module("ray.rllib.env.atari_wrappers", FrameStack=FrameStack)


class _TensorFlowModules(tuple[Any, ...]):
    """Today's three results of `try_import_tf()`, which also act as its old one, `tf.compat.v1`."""

    def __getattr__(self, name: str) -> Any:
        if self[0] is None:
            raise AttributeError(f"tf.{name} needs TensorFlow. Set `framework: tf2` in config.")
        return getattr(self[0], name)

    def __bool__(self) -> bool:
        return self[0] is not None


@functools.cache
def _try_import_tf() -> None:
    current = importlib.import_module("ray.rllib.utils.framework").try_import_tf
    for module in ("ray.rllib.utils", "ray.rllib.utils.framework"):
        _define_module(module, try_import_tf=lambda *a, **k: _TensorFlowModules(current(*a, **k)))


class _Size(int):
    """A size with the `value` attribute that TensorFlow 1's `Dimension` had."""

    @property
    def value(self) -> int:
        return int(self)


def _shape_values() -> None:
    if "tensorflow" in sys.modules:
        _give_plugins_sizes(sys.modules["tensorflow"].TensorShape)


@functools.cache
def _give_plugins_sizes(shape_class: Any) -> None:
    """Indexing a shape or iterating over it gives `_Size` to a plugin, and `int` to a library."""
    get_item, iterate = shape_class.__getitem__, shape_class.__iter__

    def caller_is_plugin() -> bool:
        return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in PLUGIN_FOLDERS

    def sized(size: Any) -> Any:
        return _Size(size) if type(size) is int else size

    def __getitem__(self: Any, key: Any) -> Any:
        return sized(get_item(self, key)) if caller_is_plugin() else get_item(self, key)

    def __iter__(self: Any) -> Any:
        return map(sized, iterate(self)) if caller_is_plugin() else iterate(self)

    shape_class.__getitem__, shape_class.__iter__ = __getitem__, __iter__
