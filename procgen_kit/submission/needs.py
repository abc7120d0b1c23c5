"""Which files an experiment needs, found by reading the code, without running it."""

import ast
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.settings import fold_case
from evaluator.rules.manifest import MANIFEST
from evaluator.rules.ranges import GAMES
from procgen_kit.experiment.experiment import TopLevelSettings
from procgen_kit.experiment.legacy import Translation
from procgen_kit.experiment.settings import ModelConfig
from procgen_kit.plugins.scan import plugin_files, registrations, syntax_nodes

_ALWAYS = (
    *("run.sh", "train.py", "rollout.py", MANIFEST),
    *("requirements*.txt", "constraints.txt", "pyproject.toml"),
    *("procgen_kit/**/*.py", "evaluator/**/*.py"),
)


def needed_files(root: Path, experiment: Path, document: Document) -> set[Path]:
    """The kit, the experiment, its plugins' code, and any file that those name."""
    code = plugin_code(root, document)
    named = _existing(_strings(document.data), root, experiment.parent)
    for path in code:
        literals = [node.value for node in syntax_nodes(path) if isinstance(node, ast.Constant)]
        named |= {f for f in _existing(literals, root, path.parent) if f.is_relative_to(root)}
    always = {path for pattern in _ALWAYS for path in root.glob(pattern) if path.is_file()}
    return always | {experiment} | code | named


def plugin_code(root: Path, document: Document) -> set[Path]:
    """The files that register the experiment's plugins, and those that they import in turn."""
    document = Translation(document).document
    outline, config = document.read_as(TopLevelSettings), document.section("config")
    model = config.section("model").read_as(ModelConfig).custom_model
    names = [outline.run, outline.env, model, config.section("callbacks").data]
    wanted, files = {fold_case(name) for name in names if name}, plugin_files(root)
    registrars = [(fold_case(name), path) for path in files for _, name, _ in registrations(path)]
    waiting = [path for name, path in registrars if name in wanted]
    if wanted - {name for name, _ in registrars}:  # It may be computed, so all will be imported.
        waiting = files
    listed = set(_listed_names(config.data))
    waiting = waiting + [path for name, path in registrars if name in listed]
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imported_by(path, root)
    return found


def branches_on_games(root: Path, code: Iterable[Path]) -> Iterator[str]:
    """Where a game's name is compared with, matched, or made the key of a table."""
    for path in sorted(code):
        lines: dict[int, str] = {}
        for node in syntax_nodes(path):
            for part in (inner for tested in _tested_by(node) for inner in ast.walk(tested)):
                if isinstance(part, ast.Constant) and fold_case(part.value) in GAMES:
                    lines.setdefault(part.lineno, fold_case(part.value))
        for line, game in sorted(lines.items())[:3]:
            yield (
                f"{path.relative_to(root)}:{line}: this seems to branch on {game!r}, and the rules "
                "forbid logic for a particular game."
            )


def _tested_by(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Compare() | ast.MatchValue():
            return [node]
        case ast.If(test=test) | ast.IfExp(test=test):
            return [test]
        case ast.Dict(keys=keys):
            return [key for key in keys if key]
        case ast.Assign(value=ast.Set() | ast.List() | ast.Tuple() as names):
            return [names]
    return []


def _imported_by(path: Path, root: Path) -> Iterator[Path]:
    """The submission's own modules, wherever in the file their import stands."""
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
        for depth in range(1, len(parts) + 1 if parts[:1] != ("procgen_kit",) else 0):
            name = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (name / "__init__.py", name.with_suffix(".py")))


def _strings(data: Any) -> list[Any]:
    if isinstance(data, dict | list):
        values = data.values() if isinstance(data, dict) else data
        return [text for value in values for text in _strings(value)]
    return [data]


def _listed_names(config: dict[Any, Any]) -> Iterator[str]:
    """What may name a wrapper or the like. Only its algorithm knows which keys are such lists."""
    for value in config.values():
        for entry in value if isinstance(value, list) else [value] * isinstance(value, str):
            yield from map(fold_case, entry if isinstance(entry, dict) else [entry])


def _existing(values: Iterable[Any], *folders: Path) -> set[Path]:
    texts = [os.path.expanduser(v) for v in values if isinstance(v, str)]  # noqa: PTH111
    paths = {os.path.normpath(folder / text) for text in texts for folder in folders}
    return {Path(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113  Never raises.
