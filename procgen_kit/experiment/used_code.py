"""Find which of a submission's files can affect an experiment, without running any of its code.

A file that is wrongly left out would give old results for new code. So wherever the source does
not show what it uses, as when it imports a computed name, every file counts.
"""

import ast
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.settings import fold_case
from evaluator.judging.digests import code_digest, digest_of, is_docstring, without_comments
from evaluator.judging.snapshot import SubmissionFiles
from evaluator.rules.manifest import MANIFEST
from procgen_kit.experiment.space import is_search_space
from procgen_kit.install.starter import KIT_FILES
from procgen_kit.plugins.scan import (
    PLUGIN_FOLDERS,
    imported_names,
    plugin_files,
    registrations,
    syntax_nodes,
)

KIT_PACKAGES = ("procgen_kit", "evaluator")
# These parts of the kit only start runs or show their results.
_NEVER_TRAINS = re.compile(
    r"evaluator/(grader|pages|scoring)/.*"
    r"|procgen_kit/(cloud|evaluation|ideas|parity|reports|results|submission)/.*"
)
_ENTRY_POINTS = ("train.py", "rollout.py", "sitecustomize.py", "usercustomize.py")
_SET_UP_FILES = re.compile(r"run\.sh|setup\.py|pyproject\.toml|(requirements|constraints).*\.txt")
_DOCUMENTATION = re.compile(r"(?i)docs/.*(?<!\.py)|.*\.(md|rst|ipynb)|(.*/)?(license|\.git\w+)")
_DEFAULT_PLUGINS = {
    ("run",): (),
    ("env",): ("procgen_env_wrapper",),
    ("config", "model", "custom_model"): ("impala_cnn_torch", "impala_cnn_tf"),
    ("config", "callbacks"): (),
}
_DATA_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".pkl", ".ckpt", ".h5", ".safetensors")
_PLUGIN_LISTS = (
    "wrappers",
    "reward_transforms",
    "augmentations",
    "auxiliary_losses",
    "level_sampler",
)
# Code that uses one of these can reach a file without naming it.
_UNTRACEABLE_CALLS = {"exec", "eval", "__import__"}
_UNTRACEABLE_NAMES = {
    *("importlib", "runpy", "pkgutil", "subprocess", "system", "popen"),
    *("glob", "rglob", "iterdir", "listdir", "scandir", "walk", "addsitedir"),
}


def uses_the_kit(submission: Path) -> bool:
    return (submission / "procgen_kit").is_dir()


def is_own_code(name: str) -> bool:
    """Whether a file is the user's, rather than one that an upgrade of the kit replaces."""
    return Path(name).parts[0] not in KIT_FILES


def used_file_digests(
    files: SubmissionFiles, experiment: Document, parse_kit: bool = True, outside_data: bool = True
) -> dict[str, str]:
    """Map each file that the experiment may use to a digest that ignores comments.

    Parsing the kit's own packages takes a second. Without `parse_kit`, their comments count.
    Without `outside_data`, no file outside the snapshot is read.
    """
    digests = {}
    code = plugin_code(files.root, experiment)
    for name in _used_files(files, experiment, code):
        if (path := files.root / name).is_file():
            parse = parse_kit or name.parts[0] not in KIT_PACKAGES
            digests[str(name)] = code_digest(name, path.read_bytes()) if parse else _sha256(path)
    return digests | _outside_data_digests(files, experiment, code) if outside_data else digests


def can_affect_training(name: Path) -> bool:
    """Whether a file of the kit's own packages takes part in training, a rollout or judging."""
    return not (_NEVER_TRAINS.fullmatch(str(name)) or _DOCUMENTATION.fullmatch(str(name)))


def plugin_code(root: Path, experiment: Document) -> set[Path]:
    """Return the files that register the experiment's plugins, and their transitive imports."""
    files = plugin_files(root)
    registered = [(fold_case(name), path) for path in files for _, name, _ in registrations(path)]
    required = set(map(fold_case, _required_plugins(experiment)))
    if required - {name for name, _ in registered}:
        return _with_imports(files, root)  # A computed name makes the kit import every plugin.
    named = required | set(map(fold_case, _words(experiment.data)))
    for keys, defaults in _DEFAULT_PLUGINS.items():
        if not isinstance(experiment.section(*keys).data, str):
            named.update(defaults)
    code: set[Path] = set()
    while more := {path for name, path in registered if name in named} - code:
        code |= _with_imports(more, root)
        named.update(map(fold_case, _string_literals(code)))  # A plugin can name another.
    return code


def leaf_values(data: Any) -> list[Any]:
    if isinstance(data, dict | list):
        values = data.values() if isinstance(data, dict) else data
        return [leaf for value in values for leaf in leaf_values(value)]
    return [data]


def existing_files(values: Iterable[Any], *folders: Path) -> set[Path]:
    """Return the files that `values` name. Unlike `Path.is_file`, `os.path.isfile` never raises."""
    texts = [os.path.expanduser(v) for v in values if isinstance(v, str)]  # noqa: PTH111
    paths = {os.path.normpath(folder / text) for text in texts for folder in folders}
    return {Path(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113


def _outside_data_digests(
    files: SubmissionFiles, experiment: Document, code: set[Path]
) -> dict[str, str]:
    """Hash what the experiment or its code names, but a snapshot would not hold.

    Only arrays and weights count among the files that code names. It may write to the others.
    """
    values = [each for each in leaf_values(experiment.data) if isinstance(each, str)]
    data_files = (text for text in _string_literals(code) if text.endswith(_DATA_SUFFIXES))
    named = existing_files([*values, *data_files], files.root)
    named -= {files.root / name for name in files.names}
    digests = {str(path): _sha256(path) for path in named}
    for folder in (Path(each) for each in values if re.match(r"/[^/]+/[^/]", each)):
        if os.path.isdir(folder):  # noqa: PTH112 (`Path.is_dir` raises for a long text.)
            stats = {str(path): path.stat() for path in folder.rglob("*") if path.is_file()}
            digests[str(folder)] = digest_of({k: (s.st_size, s.st_mtime) for k, s in stats.items()})
    return digests


def _used_files(files: SubmissionFiles, experiment: Document, plugins: set[Path]) -> list[Path]:
    root = files.root
    names = files.names
    run_folders = {name.parent for name in names if name.name == "metrics.jsonl"}
    own = [name for name in names if name.parts[0] not in KIT_PACKAGES]
    entry_points = [root / name for name in own if str(name) in _ENTRY_POINTS]
    code = plugins | _with_imports(entry_points, root)
    nodes = [node for path in code for node in syntax_nodes(path)]
    strings = {*_string_literals(code), *_words(experiment.data)}
    named = _named_files(own, strings)
    everything_counts = (
        not uses_the_kit(root)
        or any(map(_is_untraceable, nodes))
        or _set_up_uses_own_files(root, own)
        or any(name.suffix in (".py", ".sh") and root / name not in code for name in named)
        or any((root / name).is_dir() for name in own)  # A link to a folder.
    )
    imported = {name.replace(".", "/") for node in nodes for name in imported_names(node)}
    imported_folders = tuple({"/".join(name.split("/")[:2]) + "/" for name in imported})
    code_folders = {*PLUGIN_FOLDERS, *(path.relative_to(root).parts[0] for path in code)}

    def is_used(name: Path) -> bool:
        if name.parts[0] in KIT_PACKAGES:
            return can_affect_training(name) or str(name).startswith(imported_folders)
        if root / name in code or name in named or _SET_UP_FILES.fullmatch(str(name)):
            return True
        if _is_descriptive(name):
            return False
        if name.parts[0] in code_folders and name.suffix != ".py":
            return True
        return everything_counts and run_folders.isdisjoint(name.parents[:-1])

    return list(filter(is_used, names))


def _is_descriptive(name: Path) -> bool:
    return str(name) == MANIFEST or bool(_DOCUMENTATION.fullmatch(str(name)))


def _required_plugins(experiment: Document) -> Iterator[Any]:
    """Yield the names that must be registered somewhere, for the experiment to be valid."""
    for keys in _DEFAULT_PLUGINS:
        yield from filter(None, leaf_values(experiment.section(*keys).data))
    for key in _PLUGIN_LISTS:
        yield from _entry_names(experiment.section("config", key).data)


def _entry_names(entries: Any) -> Iterator[Any]:
    if is_search_space(entries):
        entries = list(entries.values())
    if isinstance(entries, list):
        yield from (name for entry in entries for name in _entry_names(entry))
    elif entries:
        names = entries if isinstance(entries, dict) else [entries]
        yield from (name for name in names if ".wrappers." not in str(name))  # Not a library's.


def _words(data: Any) -> Iterator[str]:
    """Yield the keys and text values at every depth. Only an algorithm knows which name plugins."""
    if isinstance(data, dict | list | tuple):
        for each in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _words(each)
    elif isinstance(data, str):
        yield data


def _string_literals(code: Iterable[Path]) -> Iterator[str]:
    nodes = [node for path in code for node in syntax_nodes(path)]
    docstrings = {child for node in filter(is_docstring, nodes) for child in ast.walk(node)}
    for node in nodes:
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and node not in docstrings
        ):
            yield node.value


def _named_files(names: list[Path], strings: set[str]) -> set[Path]:
    """Return the files whose path could be built from `strings`, as in f"tables/{game}.npy"."""
    paths = [text for text in strings if not re.search(r"\s", text)]  # Not a message.
    parts = {part for text in paths for part in text.split("/") if part not in PLUGIN_FOLDERS}
    endings = tuple(
        end[0] for text in strings if (end := re.search(r"[\w.-]*\.[a-zA-Z]\w*$", text))
    )
    modules = {text.partition(":")[0].replace(".", "/") + ".py" for text in paths if ":" in text}
    return {
        name
        for name in names
        if name.parts[0] in parts or name.name.endswith(endings) or str(name) in modules
    }


def _is_untraceable(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name):
            return name in _UNTRACEABLE_CALLS
        case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
            return True
        case ast.Attribute(attr=name):
            return name in _UNTRACEABLE_NAMES
    imported = imported_names(node)
    parts = {part for name in imported for part in name.split(".")}
    return "sys.path" in imported or not _UNTRACEABLE_NAMES.isdisjoint(parts)


def _set_up_uses_own_files(root: Path, names: list[Path]) -> bool:
    """Whether run.sh or a list of requirements names a file or folder that the kit's do not."""
    scripts = [name for name in names if re.fullmatch(r"run\.sh|requirements.*\.txt", str(name))]
    text = b"\n".join(without_comments(name, (root / name).read_bytes()) for name in scripts)
    script = text.decode(errors="replace")
    paths = [word for word in re.findall(r"[\w./-]+", script) if re.search("[./]", word)]
    mentioned = {part for path in paths for part in path.split("/")}
    mentioned.update(re.findall(r"(?:\bcd|\s-m|-e|--editable) +[\"']?([\w-]+)", script))
    others = (
        n for n in names if not (str(n) in _ENTRY_POINTS or n in scripts or _is_descriptive(n))
    )
    return any({name.parts[0], name.parts[0].removesuffix(".py")} & mentioned for name in others)


def _with_imports(paths: Iterable[Path], root: Path) -> set[Path]:
    found: set[Path] = set()
    to_visit = list(paths)
    while to_visit:
        if (path := to_visit.pop()) not in found:
            found.add(path)
            to_visit += _imported_by(path, root)
    return found


def _imported_by(path: Path, root: Path) -> Iterator[Path]:
    """Yield the submission's modules, except the kit's, that `path` imports, even in functions."""
    package = path.relative_to(root).parts[:-1]
    modules = [package]
    for node in syntax_nodes(path):
        if isinstance(node, ast.Import):
            modules += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            modules += [(*base, alias.name) for alias in node.names]
    for parts in modules:
        for depth in range(1, len(parts) + 1 if parts and parts[0] not in KIT_PACKAGES else 0):
            name = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (name / "__init__.py", name.with_suffix(".py")))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
