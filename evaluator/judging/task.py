"""One game and seed to judge, and what its agent is given."""

import hashlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evaluator.games.library import SERVER_VARIABLE
from evaluator.games.settings import GameSettings, PrivateGame
from evaluator.judging.folder import EvaluationFolder, EvaluationRecord
from evaluator.limits.sandbox import sandbox_command
from evaluator.proxy.server_process import ServerProcess
from evaluator.proxy.terms import Terms
from evaluator.rules.rules import Rules

# The rest of the judge's environment may hold credentials, or the address of its own Ray.
PASSED_ON = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE")


@dataclass(frozen=True)
class GameTask:
    evaluation: EvaluationFolder
    record: EvaluationRecord
    game: str
    seed: int
    environment: Path
    """Where `run.sh --setup` was told to install."""
    jobs: int
    isolate: bool
    hidden: tuple[Path, ...] = ()
    """Folders that an isolated agent does not see, besides the evaluation's."""

    @property
    def rules(self) -> Rules:
        return self.record.plan.rules

    @property
    def folder(self) -> Path:
        return self.evaluation.game(self.game, self.seed)

    @property
    def work(self) -> Path:
        """The agent's own: its copy of the submission, its home and its temporary files."""
        return self.folder / "work"

    @property
    def outputs(self) -> Path:
        return self.folder / "outputs"

    @property
    def address(self) -> Path:
        return self.folder / "server" / "socket"

    @property
    def private(self) -> PrivateGame | None:
        return self.record.plan.private_games.get(self.game)

    def terms(self, training: bool) -> Terms:
        rules, private = self.rules, self.private
        return Terms(
            phase="train" if training else "rollout",
            game=private.told(rules, training)
            if private
            else GameSettings.by_rules(rules, self.game, training),
            seed=self.seed,
            steps=rules.steps if training else None,
            episodes=None if training else rules.episodes,
            seconds=rules.train_time if training else rules.rollout_time,
            grace_seconds=rules.grace_time,
            max_envs=rules.max_envs,
        )

    def secret(self, terms: Terms) -> int:
        """What the phase's levels follow from."""
        text = f"{self.record.secret} {self.game} {self.seed} {terms.phase}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest())

    def server(self, terms: Terms, cpus: Iterable[int]) -> ServerProcess:
        played = self.private.played(self.rules, terms.phase == "train") if self.private else None
        engine = self.private.engine if self.private else None
        return ServerProcess(
            self.address, terms, self.secret(terms), self.evaluation.judge, cpus, played, engine
        )

    def variables(self, isolated: bool) -> dict[str, str]:
        return {
            **{name: os.environ[name] for name in PASSED_ON if name in os.environ},
            **shared_variables(self.evaluation, self.record, self.environment),
            SERVER_VARIABLE: str(self.address),
            "OUTPUTS_DIR": str(self.outputs),
            "EPISODES": str(self.rules.episodes),
            "HOME": str(self.work / "home"),
            "TMPDIR": "/tmp" if isolated else str(self.work / "tmp"),
            "PYTHONUNBUFFERED": "1",
        }

    def sandbox(self, gpu: bool) -> list[str]:
        # Set-up may have recorded paths in `prepared`, as pip -e does.
        evaluation = self.evaluation
        return sandbox_command(
            tmp=self.work / "tmp",
            hidden=[evaluation.path, *self.hidden],
            readable=[evaluation.judge, evaluation.prepared, self.environment, self.address.parent],
            writable=[self.work / "submission", self.work / "home", self.outputs],
            gpu=gpu,
        )


def shared_variables(
    evaluation: EvaluationFolder, record: EvaluationRecord, venv: Path
) -> dict[str, str]:
    """What `run.sh` is told in all three of its calls."""
    return {
        "AICROWD_IS_GRADING": "true",
        "EXPERIMENT": record.plan.experiment,
        "PROCGEN_KIT_VENV": str(venv),
        # An agent with no environment of its own finds the client through these two.
        "PROCGEN_KIT_PYTHON": sys.executable,
        "PYTHONPATH": str(evaluation.judge),
    }
