"""The best trial, as an experiment file that is ready to train."""

from pathlib import Path

import yaml

from evaluator.documents.storage import atomic_file
from procgen_kit.experiment.experiment import check_experiment
from procgen_kit.plugins.catalogue import PluginRegistry
from procgen_kit.sweeps.record import StageResult, Sweep


def write_winner(sweep: Sweep, registry: PluginRegistry) -> Path | None:
    """None if no trial has a score."""
    plan, best = sweep.plan, next(iter(sweep.ranked()), None)
    if not (best and (results := sweep.trials[best].results)) or results[-1].score is None:
        return None
    lineage = _lineage(sweep, best)
    document = plan.filled(plan.setting(lineage[-1].point))
    keys = check_experiment(plan.name, document, registry).config.key_names()
    games = ", ".join(plan.sweep.games)
    lines = [f"{best} of a sweep: a mean score of {results[-1].score:.3f} on {games}."]
    for key in plan.space:
        values = [plan.setting(each.point)[key] for each in lineage]
        if all(value == values[0] for value in values):
            continue
        if (schedule := f"{key.lower().removeprefix('config.')}_schedule") in keys:
            document = document.without(*key.split("."))
            document = document.replacing(["config", schedule], _steps(lineage, values))
        else:
            lines.append(f"{key} has no schedule, so this is its last value. By stage: {values}.")
    text = "".join(f"# {line}\n" for line in lines)
    text += yaml.safe_dump({plan.name: document.data}, sort_keys=False, default_flow_style=None)
    with atomic_file(path := sweep.path / "best.yaml") as file:
        file.write(text.encode())
    return path


def _lineage(sweep: Sweep, name: str) -> list[StageResult]:
    """The results that its checkpoints descend from, by stage."""
    found: list[StageResult] = []
    for stage in reversed(range(len(sweep.trials[name].results))):
        found.insert(0, sweep.trials[name].results[stage])
        name = found[0].came_from
    return found


def _steps(lineage: list[StageResult], values: list[float]) -> list[list[float]]:
    """A schedule's points are joined by lines, so each change takes two, a step apart."""
    points = [[0, values[0]]]
    for result, before, after in zip(lineage, values, values[1:], strict=False):
        steps = min(each.steps for each in result.runs.values())
        if after != before and steps - 1 > points[-1][0]:
            points += [[steps - 1, before], [steps, after]]
    return points
