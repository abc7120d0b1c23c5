"""Find plugins' names by reading their syntax, so that only the files in use get imported."""

import ast
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path

from evaluator.documents.errors import Failure

PLUGIN_FOLDERS = ("models", "envs", "algorithms")


class PluginKind(Enum):
    """A kind of plugin, valued by the function that registers one."""

    MODEL = "register_custom_model"
    ENV = "register_env"
    ALGORITHM = "register_trainable"
    CALLBACKS = "register_callbacks"
    WRAPPER = "register_wrapper"
    AUGMENTATION = "register_augmentation"
    REWARD_TRANSFORM = "register_reward_transform"

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


def plugin_files(submission: Path) -> list[Path]:
    """Every Python file in the plugin folders, but for hidden ones such as editors' backups."""
    return [
        path
        for folder in PLUGIN_FOLDERS
        for path in sorted((submission / folder).rglob("*.py"))
        if not any(part.startswith(".") for part in path.relative_to(submission).parts)
    ]


def syntax_nodes(path: Path) -> list[ast.AST]:
    """None of a broken file. Importing it says what is wrong, if an experiment needs it."""
    with suppress(SyntaxError, ValueError, OSError):
        return list(ast.walk(ast.parse(path.read_bytes())))
    return []


def imported_names(node: ast.AST) -> list[str]:
    """The full names that an import statement brings in."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def imports_tensorflow(path: Path) -> bool:
    marks = {"tensorflow", "tf_keras", "TFModelV2", "try_import_tf"}
    names = (name for node in syntax_nodes(path) for name in imported_names(node))
    found = {part for name in names for part in name.split(".")}
    # In 2020, a torch model often had an unused try_import_tf, left over from a copy.
    return bool(found & marks) and "TorchModelV2" not in found


def registrations(path: Path) -> Iterator[tuple[PluginKind, str, int]]:
    """The kind, name and line of each registration in `path` whose name is written out."""
    kinds = {kind.value: kind for kind in PluginKind}
    for node in syntax_nodes(path):
        if not isinstance(node, ast.Call):
            continue
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        named = [word.value for word in node.keywords if word.arg in ("name", "model_name")]
        match node.args or named:
            case [ast.Constant(value=str(name)), *_] if function in kinds:
                yield kinds[function], name, node.lineno


def locate_error(error: BaseException, submission: Path) -> str:
    """`file:line: Error: message`, at the innermost line that lies in a plugin, if any does."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        message = error.msg
    if not isinstance(error, Failure):
        message = f"{type(error).__name__}: {message}"
    place = plugin_location(reversed(places), submission)
    return f"{place}: {message}" if place else message


def plugin_location(frames: Iterable[tuple[str, object]], submission: Path) -> str | None:
    """`file:line` of the first of these stack frames that lies in a plugin."""
    for file, line in frames:
        if any(Path(file).is_relative_to(submission / folder) for folder in PLUGIN_FOLDERS):
            return f"{os.path.relpath(file, submission)}:{line}"
    return None
