"""Find the runs under the given paths, load what a report needs, and group them by method."""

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
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.metrics import read_metrics
from procgen_kit.runs.rollouts import ROLLOUT, Rollout, choose_rollouts
from procgen_kit.sweeps.record import Sweep

Floats = NDArray[np.float64]
# Runs whose settings differ only in these keys belong to the same method.
_PER_RUN_KEYS = ("seed", "env_name", "num_cpus_for_main_process", "num_gpus", "private_range")


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    game: str
    settings: GameSettings
    train: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """The training curve, as rows of (steps, seconds, mean return)."""
    test: Floats = field(default_factory=lambda: np.empty((0, 3)))
    """The test curve on unseen levels, with the same columns as `train`."""
    returns: tuple[float, ...] = ()
    """The return of each episode of the run's rollout. Empty if there is no rollout."""
    judged: bool = False
    seed: int | None = None

    @property
    def steps(self) -> int:
        return int(self.train[-1, 0]) if len(self.train) else 0

    @property
    def final_returns(self) -> tuple[float, ...]:
        """The rollout's returns if there are any, otherwise the last test or training mean."""
        return self.returns or tuple((self.test if len(self.test) else self.train)[-1:, 2].tolist())

    @property
    def basis(self) -> str:
        """The source of `final_returns`, as the table of returns names it."""
        if self.returns:
            return "the judge" if self.judged else "rollouts"
        return "tests" if len(self.test) else "training"


class RunLoader:
    """Loads runs into `methods`. A method is a sweep's trial, an evaluation or an experiment."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.notes: list[str] = []
        self._groups: dict[str, dict[Any, list[Run]]] = defaultdict(lambda: defaultdict(list))
        self._seen: set[Path] = set()
        for path in paths:
            if not (folders := list(_result_folders(path.resolve()))):
                raise InputError(f"{path}: no run, sweep or evaluation here. Check the path.")
            for folder in folders:
                self._add(folder)
        self.methods = self._name_methods()

    def _name_methods(self) -> dict[str, list[Run]]:
        """Name each group of runs. Groups that share a name but not their settings are numbered."""
        found = {}
        for name, variants in self._groups.items():
            for number, runs in enumerate(variants.values(), 1):
                label = f"{name} #{number}" if len(variants) > 1 else name
                found[label] = runs
                if len(variants) > 1:
                    self.notes.append(f"{label} is the method that includes {runs[0].path}.")
        return found

    def _add(self, folder: Path) -> None:
        if (folder / "evaluation.json").exists():
            self._add_evaluation(EvaluationFolder(folder))
        elif (folder / "sweep.json").exists():
            sweep = Sweep.read(folder)
            plan = sweep.plan
            for name in sweep.trials:
                label = f"{plan.name}: {sweep.label(name)}" if plan.space else plan.name
                for record in sorted(folder.glob(f"runs/{name}/*/run.json")):
                    self._add_run(record.parent, label, (folder, name))
        else:
            self._add_run(folder)

    def _add_run(self, folder: Path, label: str | None = None, variant: Any = None) -> None:
        if folder not in self._seen and (found := self._read(folder)):
            self._seen.add(folder)
            run, record = found
            if not run.final_returns:
                self.notes.append(f"{folder} is left out: it has not finished an episode yet.")
                return
            if not variant:
                settings = {key: record["experiment"][key] for key in ("run", "env", "config")}
                variant = repr(_method_settings(settings))
            group = self._groups[label or record["name"]][variant]
            run = replace(run, seed=record["seed"])
            # A run with the same game and seed is a copy or a restart. Keep the longer of the two.
            duplicate = next((r for r in group if (r.game, r.seed) == (run.game, run.seed)), None)
            group.append(run)
            if duplicate:
                group.remove(shorter := min(run, duplicate, key=lambda each: each.steps))
                self.notes.append(f"{shorter.path} is left out: another run has its game and seed.")

    def _add_evaluation(self, folder: EvaluationFolder) -> None:
        if folder.path in self._seen:
            return
        self._seen.add(folder.path)
        plan = folder.record().plan
        for game, seed in plan.pairs:
            outputs = folder.game(game, seed) / "outputs"
            records = outputs.glob("*/*/run.json")
            latest = max(records, key=lambda path: path.stat().st_mtime, default=None)
            if private := plan.private_games.get(game):
                settings = private.agent_settings(plan.rules, True)
            else:
                settings = GameSettings.by_rules(plan.rules, game, True)
            run = Run(outputs, game, settings)
            if latest and (found := self._read(latest.parent)):
                # Keep the agent's curves, but trust only the judge's returns for the rollout.
                run = replace(found[0], game=game, settings=settings, returns=())
            result = folder.result(game, seed)
            if result and result.verdict is not Verdict.EVALUATOR_FAULT:
                run = replace(run, returns=result.counted_returns, judged=True)
            if run.final_returns:
                self._groups[f"{Path(plan.experiment).stem} (judged)"][folder.path].append(run)

    def _read(self, folder: Path) -> tuple[Run, dict[str, Any]] | None:
        try:
            record = RunFolder(folder).record()
            given = Document(record["experiment"], str(folder)).section("config", "env_config")
            game = given.read_as(EnvConfig).game
            rows = read_metrics(folder)
            files = filter(ROLLOUT.claims, folder.glob("rollouts/*.json"))
            rollouts = [Rollout.read(file) for file in files]
        except (InputError, OSError) as error:
            self.notes.append(f"{folder} is left out: {error}")
            return None
        # A rollout from before the run was last resumed played an out-of-date checkpoint.
        recent = (each for each in rollouts if each.finished > record["started"])
        chosen = choose_rollouts(recent).get(game.env_name)
        returns = chosen.returns if chosen and not chosen.caveats else ()
        train = _curve((row, row) for row in rows)
        test = _curve((row, row["evaluation"]) for row in rows if "evaluation" in row)
        return Run(folder, game.env_name, game, train, test, returns), record


def _result_folders(path: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(path):
        subfolders.sort()
        if {"run.json", "sweep.json", "evaluation.json"} & set(files):
            subfolders.clear()
            yield Path(folder)


def _curve(rows: Iterable[tuple[dict[str, Any], dict[str, Any]]]) -> Floats:
    points = [
        (row["timesteps_total"], row["time_total_s"], metrics["episode_reward_mean"])
        for row, metrics in rows
        if metrics["episode_reward_mean"] is not None
    ]
    return np.array(points, float).reshape(-1, 3)


def _method_settings(data: Any) -> Any:
    if isinstance(data, dict):
        kept = (key for key in data if key not in _PER_RUN_KEYS)
        return sorted((key, repr(_method_settings(data[key]))) for key in kept)
    return data
