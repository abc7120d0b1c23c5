"""Open a checkpoint as an `Agent`. torch and RLlib are imported only once it has been found."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluator.proxy.server_process import PACKAGE_ROOT
from procgen_kit.agents.submission import PathLike, find_submission
from procgen_kit.experiment.file import as_overrides
from procgen_kit.notes import note
from procgen_kit.plugins.catalogue import PinnedRegistry
from procgen_kit.plugins.libraries import before_importing_ray, use_tensorflow
from procgen_kit.runs.checkpoints import checkpoints_at

if TYPE_CHECKING:
    from procgen_kit.agents.agent import Agent


def load(
    run_or_checkpoint: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    submission: PathLike | None = None,
) -> "Agent":
    """Load a checkpoint, or the checkpoint that `rollout` would play from a run's folder.

    `overrides` maps dotted keys to values, as `--set` does.
    """
    path, changes = Path(run_or_checkpoint).expanduser(), as_overrides(overrides or {})
    (checkpoint, *others), _ = checkpoints_at(path, changes)
    if others:
        note(f"an Agent is one network, so only {checkpoint.path.name} is loaded.")
    registry = PinnedRegistry(find_submission(submission, path, PACKAGE_ROOT))
    before_importing_ray()
    if checkpoint.experiment["config"]["framework"] == "tf2":
        use_tensorflow(registry.submission)
    from procgen_kit.agents.agent import Agent

    return Agent(checkpoint, changes, registry)
