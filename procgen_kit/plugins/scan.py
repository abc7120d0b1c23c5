"""Find plugins by parsing their source, so that only the files in use need to be imported."""

import ast
import functools
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from evaluator.documents.errors import Failure
from procgen_kit.plugins.advice import porting_advice

PLUGIN_FOLDERS = ("models", "envs", "algorithms")


class PluginKind(Enum):
    """A kind of plugin. Each member's value is the name of the function that registers it."""

    MODEL = "register_custom_model"
    ENV = "register_env"
    ALGORITHM = "register_trainable"
    CALLBACKS = "register_callbacks"
    WRAPPER = "register_wrapper"
    AUGMENTATION = "register_augmentation"
    AUXILIARY_LOSS = "register_auxiliary_loss"
    REWARD_TRANSFORM = "register_reward_transform"
    LEVEL_SAMPLER = "register_level_sampler"

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def plugin_files(submission: Path) -> list[Path]:
    """Return every Python file in the plugin folders, except hidden files (editors' backups)."""
    return [
        path
        for folder in PLUGIN_FOLDERS
        for path in sorted((submission / folder).rglob("*.py"))
        if not any(part.startswith(".") for part in path.relative_to(submission).parts)
    ]


def syntax_nodes(path: Path) -> list[ast.AST]:
    """Return all AST nodes of a file, or none if it cannot be parsed: importing it reports why."""
    with suppress(SyntaxError, ValueError, OSError):
        return _parse(path.read_bytes())
    return []


@functools.cache
def _parse(source: bytes) -> list[ast.AST]:
    return list(ast.walk(ast.parse(source)))


def imported_names(node: ast.AST) -> list[str]:
    """Return the dotted names that `node` imports, or an empty list if it is not an import."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def imports_tensorflow(path: Path) -> bool:
    markers = {"tensorflow", "tf_keras", "TFModelV2", "try_import_tf"}
    names = (name for node in syntax_nodes(path) for name in imported_names(node))
    found = {part for name in names for part in name.split(".")}
    # Exclude torch models: those from 2020 often import try_import_tf without using it.
    return bool(found & markers) and "TorchModelV2" not in found


def registrations(path: Path) -> Iterator[tuple[PluginKind, str, int]]:
    """Yield the kind, name and line of each plugin that `path` registers with a literal name."""
    kinds = {kind.value: kind for kind in PluginKind}
    for node in syntax_nodes(path):
        if not isinstance(node, ast.Call):
            continue
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        named = [word.value for word in node.keywords if word.arg in ("name", "model_name")]
        match node.args or named:
            case [ast.Constant(value=str(name)), *_] if function in kinds:
                yield kinds[function], name, node.lineno


class Diverged(Failure):
    """A loss, a weight or a logit is NaN or infinite."""


class BadReturnValue(Failure):
    """A plugin's `function` returned something wrong, so the traceback no longer has its frame."""

    def __init__(self, message: str, function: Any = None) -> None:
        super().__init__(message)
        self.code = getattr(function, "__code__", None)


def locate_error(error: BaseException, submission: Path) -> str:
    """Format `error`, prefixed with the `file:line` of its innermost plugin frame, if any."""
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
        message = error.msg
    if isinstance(error, BadReturnValue) and error.code:
        frames.append((error.code.co_filename, error.code.co_firstlineno))
    if not isinstance(error, Failure):
        message = f"{type(error).__name__}: {message}"
        if advice := porting_advice(message):
            message += f"\n  {advice}"
    location = plugin_location(reversed(frames), submission)
    return f"{location}: {message}" if location else message


def located_failure(error: BaseException, submission: Path) -> Failure:
    """Return `locate_error`'s text as a `Failure` that can be sent to another process."""
    kind = Diverged if isinstance(error, Diverged) else Failure
    return kind(locate_error(error, submission))


def plugin_location(frames: Iterable[tuple[str, object]], submission: Path) -> str | None:
    """Return the `file:line` of the first of `frames` that is in a plugin file, or None."""
    for file, line in frames:
        if any(Path(file).is_relative_to(submission / folder) for folder in PLUGIN_FOLDERS):
            return f"{os.path.relpath(file, submission)}:{line}"
    return None
