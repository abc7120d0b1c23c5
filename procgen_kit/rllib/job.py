"""What the command hands to its trial."""

from dataclasses import dataclass
from pathlib import Path

from procgen_kit.experiment.experiment import Experiment
from procgen_kit.runs.folder import RunFolder


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    submission: Path
    run: RunFolder
    seed: int
    started: float
    """When the command began, by the wall clock."""
    checkpoint: Path | None = None
    """The state to go on from."""
    cpus: int = 1
    gpus: float = 0
    spare_cpus: int = 0
    """How many of the env runners get a CPU of their own. The others share the trial's."""
    own_process: bool = False
    """Whether the trial has a process to itself, whose output should go to the run's logs."""

    @property
    def same_run(self) -> bool:
        """Whether the checkpoint is this run's own (`--resume`), not another's (`--restore`)."""
        return self.checkpoint is not None and self.checkpoint.parent.parent == self.run.path
