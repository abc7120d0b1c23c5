"""The plugin registry: register a submission's plugins, and load them by name."""

import importlib
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from evaluator.documents.errors import InputError, suggestion
from procgen_kit.plugins import aliases, legacy, scan
from procgen_kit.plugins.imports import record_imports, stale_modules
from procgen_kit.plugins.libraries import tensorflow_in_use, without_garbage_collection
from procgen_kit.plugins.scan import PluginKind, imports_tensorflow, locate_error

# The plugin kinds that Ray Tune's registry cannot hold, so the kit stores them here.
_KIT_REGISTRY: dict[PluginKind, dict[str, Any]] = {
    PluginKind.CALLBACKS: {},
    PluginKind.WRAPPER: {},
    PluginKind.AUGMENTATION: {},
    PluginKind.AUXILIARY_LOSS: {},
    PluginKind.REWARD_TRANSFORM: {},
    PluginKind.LEVEL_SAMPLER: {},
}
_WRAPPER_LIBRARIES = ("gym.wrappers", "gymnasium.wrappers")

# At import, because a Ray worker imports plugins as it unpickles a run, before it has a registry.
aliases.install()


def register_callbacks(name: str, callbacks: type) -> None:
    """Register a `Callbacks` subclass, for use as `config.callbacks: name`."""
    _KIT_REGISTRY[PluginKind.CALLBACKS][name] = callbacks


def register_wrapper(name: str, wrapper: type) -> None:
    """Register a batched, `gym` or Gymnasium wrapper class, for use in `config.wrappers`."""
    _KIT_REGISTRY[PluginKind.WRAPPER][name] = wrapper


def register_augmentation(name: str, augmentation: Callable[..., Any]) -> None:
    """Register a function from images to augmented images, for use in `config.augmentations`."""
    _KIT_REGISTRY[PluginKind.AUGMENTATION][name] = augmentation


def register_auxiliary_loss(name: str, loss: type) -> None:
    """Register an `AuxiliaryLoss` subclass, for use in `config.auxiliary_losses`."""
    _KIT_REGISTRY[PluginKind.AUXILIARY_LOSS][name] = loss


def register_reward_transform(name: str, transform: Callable[..., Any]) -> None:
    """Register a function from trajectories to rewards, for use in `config.reward_transforms`."""
    _KIT_REGISTRY[PluginKind.REWARD_TRANSFORM][name] = transform


def register_level_sampler(name: str, sampler: type) -> None:
    """Register a `LevelSampler` subclass, for use as `config.level_sampler: name`."""
    _KIT_REGISTRY[PluginKind.LEVEL_SAMPLER][name] = sampler


class PluginRegistry:
    def __init__(self, submission: Path) -> None:
        self.submission = submission
        self._files = scan.plugin_files(submission)
        self._scanned: dict[PluginKind, dict[str, dict[Path, int]]] = {
            k: defaultdict(dict) for k in PluginKind
        }
        for path in self._files:
            for kind, name, line in scan.registrations(path):
                self._scanned[kind][name][path] = line
        if str(submission) not in sys.path[:1]:
            sys.path.insert(0, str(submission))

    def load(self, kind: PluginKind, name: str) -> Any:
        return _registered(kind, self.resolve(kind, name))

    def needs_tensorflow(self, model: str) -> bool:
        """Return whether the file that registers `model` imports TensorFlow."""
        models = self._scanned[PluginKind.MODEL]
        matched = _match(model, list(models))
        return bool(matched and any(map(imports_tensorflow, models[matched])))

    def resolve(self, kind: PluginKind, name: str) -> str:
        """Import the plugin called `name` (case-insensitive), and return its registered name."""
        if kind is PluginKind.WRAPPER and name.rpartition(".")[0].lower() in _WRAPPER_LIBRARIES:
            return _register_library_wrapper(name)
        if matched := _match(name, list(self._scanned[kind])):
            self._import_registering_file(kind, matched)
            if matched in _registered_names(kind):
                return matched
        # The scan misses computed names and files with syntax errors, so import every file.
        files = [f for f in self._files if tensorflow_in_use() or not imports_tensorflow(f)]
        broken = [problem for path in files if (problem := self._import(path))]
        legacy.register_custom_algorithms()
        names = _registered_names(kind)
        if registered := _match(name, names):
            return registered
        known = sorted({*names, *self._scanned[kind]})
        hint = suggestion(name, known)
        if longer := [each for each in known if each.lower().endswith(name.lower())]:
            hint = f"Did you mean {longer[0]!r}?"
        lines = [f"no {kind} named {name!r}. {hint}"]
        for other in PluginKind:
            if other is not kind and name in self._scanned[other]:
                lines.append(f"  A plugin of another kind has that name: {other}.")
        for problem in dict.fromkeys(broken):
            lines.append(f"  It may be in a file that fails to load: {problem}")
        raise InputError("\n".join(lines))

    def _import_registering_file(self, kind: PluginKind, name: str) -> None:
        files = self._scanned[kind][name]
        if len(files) > 1:
            places = " and ".join(
                f"{os.path.relpath(path, self.submission)}:{line}" for path, line in files.items()
            )
            raise InputError(f"the {kind} {name!r} is registered at {places}. Rename one.")
        if problem := self._import(next(iter(files))):
            raise InputError(f"the {kind} {name!r} fails to load: {problem}")

    def _import(self, path: Path) -> str | None:
        """Import `path`. Return an error message if that fails or the code is outdated."""
        legacy.patch_gym()
        relative = path.relative_to(self.submission)
        if (path.with_suffix("") / "__init__.py").exists():
            folder = relative.with_suffix("")
            return f"{relative}: the package {folder}/ hides this file. Delete or rename one."
        try:
            with without_garbage_collection():
                module = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
                importlib.import_module(module)
        except (Exception, SystemExit) as error:
            advice = self._removed_import(error) if isinstance(error, ImportError) else None
            return advice or locate_error(error, self.submission)
        return None

    def _removed_import(self, error: ImportError) -> str | None:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        for path in (each for each in reversed(files) if each in self._files):
            for line, advice in legacy.removed_imports(path):
                return f"{os.path.relpath(path, self.submission)}:{line}: {advice}"
        return None


class PinnedRegistry(PluginRegistry):
    """For a process that outlives an edit, or uses several submissions, as a notebook does.

    It imports the plugins as they are now, and keeps those versions whatever is imported later.
    """

    def __init__(self, submission: Path) -> None:
        self._names: dict[tuple[PluginKind, str], str] = {}
        self._plugins: dict[tuple[PluginKind, str], Any] = {}
        if stale := stale_modules(submission):
            _unregister(stale)
            for name in stale:
                del sys.modules[name]
            importlib.invalidate_caches()
        super().__init__(submission)

    def resolve(self, kind: PluginKind, name: str) -> str:
        if (kind, name) not in self._names:
            resolved = self._names[kind, name] = super().resolve(kind, name)
            self._plugins[kind, resolved] = _registered(kind, resolved)
            record_imports(self.submission)
        return self._names[kind, name]

    def load(self, kind: PluginKind, name: str) -> Any:
        return self._plugins[kind, self.resolve(kind, name)]


def _unregister(modules: Collection[str]) -> None:
    """Forget the plugins that are defined in `modules`, which a new version may not register."""
    for kind in PluginKind:
        for name in _registered_names(kind):
            if getattr(_registered(kind, name), "__module__", None) not in modules:
                continue
            if kind in _KIT_REGISTRY:
                del _KIT_REGISTRY[kind][name]
            else:
                tune_registry, category = _tune_category(kind)
                tune_registry.unregister(category, name)


def _register_library_wrapper(name: str) -> str:
    """Register a wrapper from `gym` or Gymnasium under its full name, and return that name."""
    legacy.patch_gym()
    module = importlib.import_module(name.rpartition(".")[0].lower())
    classes = {f"{module.__name__}.{n}": c for n, c in vars(module).items() if isinstance(c, type)}
    if not (matched := _match(name, list(classes))):
        raise InputError(f"no wrapper named {name!r}. {suggestion(name, classes)}")
    register_wrapper(matched, classes[matched])
    return matched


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
    if kind in _KIT_REGISTRY:
        return list(_KIT_REGISTRY[kind])
    tune_registry, category = _tune_category(kind)
    # Tune has no API to list its registry. `_to_flush` holds the entries until Ray starts.
    entries = [*tune_registry._to_flush, *tune_registry._registered]
    return [name for entry_category, name in entries if entry_category == category]


def _registered(kind: PluginKind, name: str) -> Any:
    if kind in _KIT_REGISTRY:
        return _KIT_REGISTRY[kind][name]
    tune_registry, category = _tune_category(kind)
    return tune_registry.get(category, name)
