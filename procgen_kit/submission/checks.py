"""Whether what is committed is what the user has been running, and whether it fits the instance."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from evaluator.documents.document import Document
from evaluator.games.interface import FRAME_SHAPE
from evaluator.grader.commit import Commit
from evaluator.grader.repository import Repository
from evaluator.limits.memory import GIB
from evaluator.rules.rules import Rules
from procgen_kit.experiment.settings import AlgorithmSettings


def changed_files(repository: Repository) -> set[str]:
    """Those that differ from the commit, or that git neither tracks nor ignores."""
    listed = repository.run("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    return {entry[3:] for entry in listed.split("\0") if entry}


def not_committed(commit: Commit, needed: Iterable[Path], changed: set[str]) -> Iterator[str]:
    root = commit.repository.path
    for path in sorted(needed):
        if not path.is_relative_to(root):
            yield f"{path}: the experiment names this file, and the judge will not have it."
            continue
        name = os.path.relpath(path.resolve(), root)
        if name in changed:
            state = "has changes that are" if name in commit.entries else "is"
            yield f"{name}: is needed, and {state} not committed. Commit it."
        elif name not in commit.entries:
            yield f"{name}: is needed, and git ignores it. Add it with git add -f, and commit."


def beyond_the_instance(
    settings: AlgorithmSettings, config: Document, rules: Rules
) -> Iterator[str]:
    instance, cpus, gpus = rules.instance, settings.num_cpus_for_main_process, settings.num_gpus
    if cpus != "auto" and cpus > instance.vcpus:
        yield (
            f"{config.where('num_cpus_for_main_process')}: num_cpus_for_main_process is {cpus}, "
            f"and the {instance.name} instance has {instance.vcpus} vCPUs. Lower it, or use auto."
        )
    if gpus != "auto" and gpus and not instance.gpu:
        yield (
            f"{config.where('num_gpus')}: num_gpus is {gpus:g}, and the {instance.name} instance "
            "has no GPU. Use 0 or auto."
        )
    # With runners, the trial opens one more game, from which it learns the env's spaces.
    if (envs := settings.num_envs + bool(settings.num_env_runners)) > rules.max_envs:
        yield (
            f"{config.where('num_envs_per_env_runner')}: the experiment opens {envs:,} games, more "
            f"than the rules' {rules.max_envs:,}. Lower num_envs_per_env_runner."
        )
    if (frames := settings.batch_size * math.prod(FRAME_SHAPE) / GIB) > instance.memory_gib:
        yield (
            f"{config.where('rollout_fragment_length')}: a batch's frames alone take {frames:.1f} "
            f"GiB, and the {instance.name} instance has {instance.memory_gib:g}. Make it smaller."
        )
