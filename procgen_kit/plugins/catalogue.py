"""Load a submission's plugins by name."""

import importlib
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError, suggestion
from procgen_kit.plugins import legacy
from procgen_kit.plugins.libraries import tensorflow_in_use, without_garbage_collection
from procgen_kit.plugins.scan import (
    PLUGIN_FOLDERS,
    PluginKind,
    imports_tensorflow,
    locate_error,
    plugin_files,
    registrations,
)

# The kinds that Tune's registry has no place for.
_OWN: dict[PluginKind, dict[str, Any]] = {
    kind: {}
    for kind in (
        PluginKind.CALLBACKS,
        PluginKind.WRAPPER,
        PluginKind.AUGMENTATION,
        PluginKind.REWARD_TRANSFORM,
    )
}
_WRAPPER_LIBRARIES = ("gym.wrappers", "gymnasium.wrappers")


def register_callbacks(name: str, callbacks: type) -> None:
    """Make a `Callbacks` subclass usable as `config.callbacks: name`."""
    _OWN[PluginKind.CALLBACKS][name] = callbacks


def register_wrapper(name: str, wrapper: type) -> None:
    """Make a batched, `gym` or Gymnasium wrapper's class usable in `config.wrappers`."""
    _OWN[PluginKind.WRAPPER][name] = wrapper


def register_augmentation(name: str, augmentation: Callable[..., Any]) -> None:
    """Make a function from pictures to pictures usable in `config.augmentations`."""
    _OWN[PluginKind.AUGMENTATION][name] = augmentation


def register_reward_transform(name: str, transform: Callable[..., Any]) -> None:
    """Make a function from trajectories to rewards usable in `config.reward_transforms`."""
    _OWN[PluginKind.REWARD_TRANSFORM][name] = transform


class PluginRegistry:
    def __init__(self, submission: Path) -> None:
        self.submission = submission
        self._files = plugin_files(submission)
        self._found: dict[PluginKind, dict[str, dict[Path, int]]] = {
            k: defaultdict(dict) for k in PluginKind
        }
        for path in self._files:
            for kind, name, line in registrations(path):
                self._found[kind][name][path] = line
        if str(submission) not in sys.path[:1]:
            sys.path.insert(0, str(submission))

    def load(self, kind: PluginKind, name: str) -> Any:
        return _registered(kind, self.resolve(kind, name))

    def needs_tensorflow(self, model: str) -> bool:
        """By the imports of the file that registers it."""
        spelt = _match(model, list(self._found[PluginKind.MODEL]))
        return bool(spelt and any(map(imports_tensorflow, self._found[PluginKind.MODEL][spelt])))

    def resolve(self, kind: PluginKind, name: str) -> str:
        """Import the plugin called `name`, in any letter case, and return its own spelling."""
        if kind is PluginKind.WRAPPER and name.rpartition(".")[0].lower() in _WRAPPER_LIBRARIES:
            return _library_wrapper(name)
        if spelt := _match(name, list(self._found[kind])):
            self._import_registrar(kind, spelt)
            if spelt in _registered_names(kind):
                return spelt
        # The name may be computed, or sit in a file too broken to scan.
        files = [
            path for path in self._files if tensorflow_in_use() or not imports_tensorflow(path)
        ]
        broken = [problem for path in files if (problem := self._import(path))]
        legacy.register_custom_algorithms()
        names = _registered_names(kind)
        if registered := _match(name, names):
            return registered
        lines = [
            f"no {kind} named {name!r}. {suggestion(name, sorted({*names, *self._found[kind]}))}"
        ]
        lines += [
            f"  It is the name of one of the {k}s."
            for k in PluginKind
            if name in self._found[k] and k is not kind
        ]
        lines += [
            f"  It may be in a file that fails to load: {each}" for each in dict.fromkeys(broken)
        ]
        raise InputError("\n".join(lines))

    def _import_registrar(self, kind: PluginKind, name: str) -> None:
        files = self._found[kind][name]
        if len(files) > 1:
            places = " and ".join(
                f"{os.path.relpath(path, self.submission)}:{line}" for path, line in files.items()
            )
            raise InputError(f"the {kind} {name!r} is registered at {places}. Rename one.")
        if problem := self._import(next(iter(files))):
            raise InputError(f"the {kind} {name!r} fails to load: {problem}")

    def _import(self, path: Path) -> str | None:
        """Import `path`, and return what is wrong with it, if anything."""
        legacy.restore_gym()
        if problem := self._outdated([path], legacy.old_try_import_tf):
            return problem
        parts, before = path.relative_to(self.submission).with_suffix("").parts, set(sys.modules)
        try:
            with without_garbage_collection():
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
        except (Exception, SystemExit) as error:
            files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
            finders = [legacy.gone_imports] * isinstance(error, ImportError)
            advice = self._outdated(files[::-1], *finders, legacy.old_try_import_tf)
            return advice or locate_error(error, self.submission)
        new = [
            vars(sys.modules[name]).get("__file__")
            for name in sys.modules.keys() - before
            if name.partition(".")[0] in PLUGIN_FOLDERS
        ]
        return self._outdated(map(Path, filter(None, new)), legacy.old_try_import_tf)

    def _outdated(
        self, paths: Iterable[Path], *finders: Callable[[Path], Iterable[tuple[int, str]]]
    ) -> str | None:
        for path in (each for each in paths if each in self._files):
            for line, advice in (found for finder in finders for found in finder(path)):
                return f"{os.path.relpath(path, self.submission)}:{line}: {advice}"
        return None


def _library_wrapper(name: str) -> str:
    """Register one of `gym`'s or Gymnasium's own wrappers, under its full name."""
    legacy.restore_gym()
    module = importlib.import_module(name.rpartition(".")[0].lower())
    classes = {f"{module.__name__}.{n}": c for n, c in vars(module).items() if isinstance(c, type)}
    if not (spelt := _match(name, list(classes))):
        raise InputError(f"no wrapper named {name!r}. {suggestion(name, classes)}")
    register_wrapper(spelt, classes[spelt])
    return spelt


def _match(name: str, names: list[str]) -> str | None:
    return name if name in names else next((n for n in names if n.lower() == name.lower()), None)


def _tune_category(kind: PluginKind) -> tuple[Any, str]:
    from ray.tune import registry

    categories = {
        PluginKind.MODEL: registry.RLLIB_MODEL,
        PluginKind.ENV: registry.ENV_CREATOR,
        PluginKind.ALGORITHM: registry.TRAINABLE_CLASS,
    }
    return registry._global_registry, categories[kind]


def _registered_names(kind: PluginKind) -> list[str]:
    if kind in _OWN:
        return list(_OWN[kind])
    tune_registry, category = _tune_category(kind)
    # Tune cannot list its registry. Entries wait in the first of these until Ray starts.
    return [
        name
        for of, name in [*tune_registry._to_flush, *tune_registry._registered]
        if of == category
    ]


def _registered(kind: PluginKind, name: str) -> Any:
    if kind in _OWN:
        return _OWN[kind][name]
    tune_registry, category = _tune_category(kind)
    return tune_registry.get(category, name)
