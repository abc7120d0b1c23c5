"""Find the runs beneath some paths, and keep of each only what a report shows."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.games.settings import GameSettings
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.results import Verdict
from procgen_kit.experiment.settings import EnvConfig
from procgen_kit.reports.scores import standing
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.rollouts import ROLLOUT, Rollout
from procgen_kit.sweeps.record import Sweep

Floats = NDArray[np.float64]
# What may differ between the runs of one method.
_INCIDENTAL = ("seed", "env_name", "num_cpus_for_main_process", "num_gpus", "private_range")


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    game: str
    settings: GameSettings
    train: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """Rows of steps, seconds and mean return."""
    test: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """The same, on unseen levels."""
    returns: tuple[float, ...] = ()
    """Of its rollout's episodes, if it has one."""
    judged: bool = False
    seed: int | None = None

    @property
    def steps(self) -> int:
        return int(self.train[-1, 0]) if len(self.train) else 0

    @property
    def final(self) -> tuple[float, ...]:
        """The best evidence of its return: a rollout, or its last test, or its last training."""
        return self.returns or tuple((self.test if len(self.test) else self.train)[-1:, 2].tolist())

    @property
    def basis(self) -> str:
        if self.returns:
            return "the judge" if self.judged else "rollouts"
        return "tests" if len(self.test) else "training"


class RunLoader:
    """Runs by method, which is one of a sweep's trials, an evaluation, or an experiment."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.notes: list[str] = []
        self._groups: dict[str, dict[Any, list[Run]]] = defaultdict(lambda: defaultdict(list))
        self._seen: set[Path] = set()
        for path in paths:
            if not (folders := list(_folders(path.resolve()))):
                raise InputError(f"{path}: no run, sweep or evaluation here. Check the path.")
            for folder in folders:
                self._add(folder)
        self.methods = self._named()

    def _named(self) -> dict[str, list[Run]]:
        """Runs of one name but of other settings are never averaged together."""
        found = {}
        for name, variants in self._groups.items():
            for number, runs in enumerate(variants.values(), 1):
                found[f"{name} #{number}" if len(variants) > 1 else name] = runs
                self.notes += [f"{name} #{number} is the one of {runs[0].path}."] * (
                    len(variants) > 1
                )
        return found

    def _add(self, folder: Path) -> None:
        if (folder / "evaluation.json").exists():
            self._add_evaluation(EvaluationFolder(folder))
        elif (folder / "sweep.json").exists():
            sweep = Sweep.read(folder)
            for name in sweep.trials:
                label = (
                    f"{sweep.plan.name}: {sweep.label(name)}"
                    if sweep.plan.space
                    else sweep.plan.name
                )
                for record in sorted(folder.glob(f"runs/{name}/*/run.json")):
                    self._add_run(record.parent, label, (folder, name))
        else:
            self._add_run(folder)

    def _add_run(self, folder: Path, label: str | None = None, variant: Any = None) -> None:
        if folder not in self._seen and (found := self._read(folder)):
            self._seen.add(folder)
            run, record = found
            if not run.final:
                self.notes.append(f"{folder} is left out: it has ended no episode yet.")
                return
            experiment = record["experiment"]
            variant = variant or repr(
                _essence({k: experiment[k] for k in ("run", "env", "config")})
            )
            # The same seed twice is one run, copied or begun again. The longer stands for it.
            group, key = self._groups[label or record["name"]][variant], (run.game, record["seed"])
            twin = next((each for each in group if (each.game, each.seed) == key), None)
            group.append(run := replace(run, seed=record["seed"]))
            if twin:
                group.remove(shorter := min(run, twin, key=lambda each: each.steps))
                self.notes.append(f"{shorter.path} is left out: another run has its game and seed.")

    def _add_evaluation(self, folder: EvaluationFolder) -> None:
        if folder.path in self._seen:
            return
        self._seen.add(folder.path)
        plan = folder.record().plan
        for game, seed in plan.pairs:
            outputs, result = folder.game(game, seed) / "outputs", folder.result(game, seed)
            latest = max(
                outputs.glob("*/*/run.json"), key=lambda path: path.stat().st_mtime, default=None
            )
            found = self._read(latest.parent) if latest else None
            private = plan.private_games.get(game)
            settings = (
                private.told(plan.rules, True)
                if private
                else GameSettings.by_rules(plan.rules, game, True)
            )
            # The agent's own account of its rollout is not trusted, but only the judge's.
            run = (
                replace(found[0], game=game, settings=settings, returns=())
                if found
                else Run(outputs, game, settings)
            )
            if result and result.verdict is not Verdict.EVALUATOR_FAULT:
                run = replace(run, returns=result.counted_returns, judged=True)
            if run.final:
                self._groups[f"{Path(plan.experiment).stem} (judged)"][folder.path].append(run)

    def _read(self, folder: Path) -> tuple[Run, dict[str, Any]] | None:
        try:
            record = RunFolder(folder).record()
            given = Document(record["experiment"], str(folder)).section("config", "env_config")
            game, rows = given.read_as(EnvConfig).game, read_metrics(folder)
            rollouts = [
                Rollout.read(p) for p in folder.glob("rollouts/*.json") if ROLLOUT.claims(p)
            ]
        except (InputError, OSError) as error:
            self.notes.append(f"{folder} is left out: {error}")
            return None
        # One of an earlier checkpoint says little of a run that has gone on since.
        played = [
            each
            for each in rollouts
            if not each.caveats
            and each.game.env_name == game.env_name
            and each.finished > record["started"]
        ]
        best = max(played, key=standing, default=None)
        train = _curve((row, row) for row in rows)
        test = _curve((row, row["evaluation"]) for row in rows if "evaluation" in row)
        return Run(folder, game.env_name, game, train, test, best.returns if best else ()), record


def _folders(path: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(path):
        inner.sort()
        if {"run.json", "sweep.json", "evaluation.json"} & set(files):
            inner.clear()
            yield Path(folder)


def _curve(rows: Iterable[tuple[dict[str, Any], dict[str, Any]]]) -> Floats:
    points = [
        (row["timesteps_total"], row["time_total_s"], part["episode_reward_mean"])
        for row, part in rows
        if part["episode_reward_mean"] is not None
    ]
    return np.array(points, float).reshape(-1, 3)


def _essence(data: Any) -> Any:
    if isinstance(data, dict):
        return sorted((key, repr(_essence(v))) for key, v in data.items() if key not in _INCIDENTAL)
    return data
