"""Check that an experiment's files are committed, and that it fits the rules' resource limits.

The needed files are found by static analysis, without running the submission's code.
"""

import ast
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from evaluator.documents.document import Document
from evaluator.documents.settings import fold_case
from evaluator.games.interface import FRAME_SHAPE
from evaluator.grader.repository import Commit, Repository
from evaluator.judging.snapshot import outside_data_marker
from evaluator.limits.memory import GIB
from evaluator.rules.manifest import MANIFEST
from evaluator.rules.ranges import GAMES
from evaluator.rules.rules import Rules
from procgen_kit.experiment.file import extended_files
from procgen_kit.experiment.settings import AlgorithmSettings
from procgen_kit.experiment.used_code import existing_files, leaf_values, plugin_code
from procgen_kit.plugins.scan import syntax_nodes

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
    named = existing_files(leaf_values(document.data), root, experiment.parent)
    named |= extended_files(experiment)
    for path in code:
        literals = [node.value for node in syntax_nodes(path) if isinstance(node, ast.Constant)]
        named |= {f for f in existing_files(literals, root, path.parent) if f.is_relative_to(root)}
    always = {path for pattern in _ALWAYS_NEEDED for path in root.glob(pattern) if path.is_file()}
    return always | {experiment} | code | named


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
