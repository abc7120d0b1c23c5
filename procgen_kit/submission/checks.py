"""Check that an experiment's files are committed, and that it fits the rules' resource limits.

The needed files are found by static analysis, without running the submission's code.
"""

import ast
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from evaluator.documents.document import Document
from evaluator.documents.settings import fold_case
from evaluator.games.interface import FRAME_SHAPE
from evaluator.grader.repository import Commit, Repository
from evaluator.judging.snapshot import outside_data_marker
from evaluator.limits.memory import GIB
from evaluator.rules.manifest import MANIFEST
from evaluator.rules.ranges import GAMES
from evaluator.rules.rules import Rules
from procgen_kit.experiment.experiment import TopLevelSettings
from procgen_kit.experiment.legacy import Translation
from procgen_kit.experiment.settings import AlgorithmSettings, ModelConfig
from procgen_kit.plugins.scan import plugin_files, registrations, syntax_nodes

_ALWAYS_NEEDED = (
    *("run.sh", "train.py", "rollout.py", MANIFEST),
    *("requirements*.txt", "constraints.txt", "pyproject.toml"),
    *("procgen_kit/**/*.py", "evaluator/**/*.py"),
)


def changed_files(repository: Repository) -> set[str]:
    """Return the files that are modified, or untracked and not ignored."""
    output = repository.run("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    return {entry[3:] for entry in output.split("\0") if entry}


def uncommitted_problems(
    commit: Commit, needed: Iterable[Path], changed: set[str]
) -> Iterator[str]:
    root = commit.repository.path
    for path in sorted(needed):
        if not path.is_relative_to(root):
            yield f"{path}: the experiment names this file, but it is outside the submission."
            continue
        name = os.path.relpath(path.resolve(), root)
        if name in changed:
            state = "has changes that are" if name in commit.entries else "is"
            yield f"{name} is needed, but {state} not committed. Commit it."
        elif name not in commit.entries:
            yield f"{name} is needed, but git ignores it. Add it with git add -f, then commit."


def excluded_problems(root: Path, needed: Iterable[Path]) -> Iterator[str]:
    """Name each needed file that the judge leaves out as pretrained weights or a dataset."""
    for name in sorted(path.relative_to(root) for path in needed if path.is_relative_to(root)):
        if marker := outside_data_marker(root, name):
            yield (
                f"{name} is needed, but the judge leaves out {marker.parent}/, which is marked "
                f"{marker.name}. The rules allow no pretrained weights or outside data, so make "
                "the experiment work without that folder."
            )


def resource_problems(settings: AlgorithmSettings, config: Document, rules: Rules) -> Iterator[str]:
    instance = rules.instance
    cpus, gpus = settings.num_cpus_for_main_process, settings.num_gpus
    if cpus != "auto" and cpus > instance.vcpus:
        yield (
            f"{config.where('num_cpus_for_main_process')}: num_cpus_for_main_process is {cpus}, "
            f"but the {instance.name} instance has {instance.vcpus} vCPUs. Lower it, or use auto."
        )
    if gpus != "auto" and gpus and not instance.gpu:
        yield (
            f"{config.where('num_gpus')}: num_gpus is {gpus:g}, but the {instance.name} instance "
            "has no GPU. Use 0 or auto."
        )
    # With env runners, the main process opens one extra env to read the env's spaces.
    if (envs := settings.num_envs + bool(settings.num_env_runners)) > rules.max_envs:
        yield (
            f"{config.where('num_envs_per_env_runner')}: the experiment opens {envs:,} envs, but "
            f"the limit is {rules.max_envs:,}. Lower num_envs_per_env_runner."
        )
    if (frames := settings.batch_size * math.prod(FRAME_SHAPE) / GIB) > instance.memory_gib:
        yield (
            f"{config.where('rollout_fragment_length')}: a batch's frames alone take {frames:.1f} "
            f"GiB, but the {instance.name} instance has {instance.memory_gib:g}. Shrink the batch."
        )


def needed_files(root: Path, experiment: Path, document: Document) -> set[Path]:
    """Return the kit's files, the experiment, its plugins' code, and any file that they name."""
    code = plugin_code(root, document)
    named = _existing_files(_leaf_values(document.data), root, experiment.parent)
    for path in code:
        literals = [node.value for node in syntax_nodes(path) if isinstance(node, ast.Constant)]
        named |= {f for f in _existing_files(literals, root, path.parent) if f.is_relative_to(root)}
    always = {path for pattern in _ALWAYS_NEEDED for path in root.glob(pattern) if path.is_file()}
    return always | {experiment} | code | named


def plugin_code(root: Path, document: Document) -> set[Path]:
    """Return the files that register the experiment's plugins, and their transitive imports."""
    document = Translation(document).document
    top_level, config = document.read_as(TopLevelSettings), document.section("config")
    model = config.section("model").read_as(ModelConfig).custom_model
    names = [top_level.run, top_level.env, model, config.section("callbacks").data]
    wanted, files = {fold_case(name) for name in names if name}, plugin_files(root)
    registered = [(fold_case(name), path) for path in files for _, name, _ in registrations(path)]
    to_visit = [path for name, path in registered if name in wanted]
    if wanted - {name for name, _ in registered}:
        to_visit = files  # A name may be computed at run time, so every plugin will be imported.
    listed = set(_listed_names(config.data))
    to_visit = to_visit + [path for name, path in registered if name in listed]
    found: set[Path] = set()
    while to_visit:
        if (path := to_visit.pop()) not in found:
            found.add(path)
            to_visit += _imported_by(path, root)
    return found


def game_specific_code(root: Path, code: Iterable[Path]) -> Iterator[str]:
    """Warn where a game's name is in a condition, a match, a dict key or an assigned collection."""
    for path in sorted(code):
        lines: dict[int, str] = {}
        for node in syntax_nodes(path):
            for part in (
                inner for tested in _branch_conditions(node) for inner in ast.walk(tested)
            ):
                if isinstance(part, ast.Constant) and fold_case(part.value) in GAMES:
                    lines.setdefault(part.lineno, fold_case(part.value))
        for line, game in sorted(lines.items())[:3]:
            yield (
                f"{path.relative_to(root)}:{line}: this seems to branch on {game!r}, but the rules "
                "forbid game-specific logic."
            )


def _branch_conditions(node: ast.AST) -> list[ast.AST]:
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
        for depth in range(1, len(parts) + 1 if parts[:1] != ("procgen_kit",) else 0):
            name = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (name / "__init__.py", name.with_suffix(".py")))


def _leaf_values(data: Any) -> list[Any]:
    if isinstance(data, dict | list):
        values = data.values() if isinstance(data, dict) else data
        return [leaf for value in values for leaf in _leaf_values(value)]
    return [data]


def _listed_names(config: dict[Any, Any]) -> Iterator[str]:
    """Yield strings that may name a plugin. Only the algorithm knows which keys list plugins."""
    for value in config.values():
        if isinstance(value, str | list | dict):
            for entry in value if isinstance(value, list) else [value]:
                yield from map(fold_case, entry if isinstance(entry, dict) else [entry])


def _existing_files(values: Iterable[Any], *folders: Path) -> set[Path]:
    """Return the files that `values` name. Unlike `Path.is_file`, `os.path.isfile` never raises."""
    texts = [os.path.expanduser(v) for v in values if isinstance(v, str)]  # noqa: PTH111
    paths = {os.path.normpath(folder / text) for text in texts for folder in folders}
    return {Path(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113
