"""A sweep in words and tables: before it runs, and after."""

from collections.abc import Iterator
from pathlib import Path

from rich.table import Table

from procgen_kit.reports.tables import pluralise, words_table
from procgen_kit.sweeps.plan import SweepPlan
from procgen_kit.sweeps.record import Sweep, TrialRecord, trial_name


def describe_plan(plan: SweepPlan) -> str:
    s, stages = plan.sweep, f", by {plan.sweep.method} in {plan.stages} stages" * plan.is_adaptive
    sizes = {"setting": plan.count, "game": len(s.games), "seed": len(s.seeds)}
    product = " × ".join(pluralise(size, noun) for noun, size in sizes.items())
    return f"{plan.name}: {product} = {pluralise(plan.count * len(plan.pairs), 'run')}{stages}"


def runs_table(plan: SweepPlan, hours: list[float]) -> Table:
    """`hours` is for one run of each trial."""
    trials = {trial_name(i): TrialRecord(point=point) for i, point in enumerate(plan.points())}
    table, sweep = (
        words_table("trial", "game", "seed", "hours", "setting"),
        Sweep(Path(), plan, trials),
    )
    for name, each in zip(trials, hours, strict=True):
        label = "chosen as it goes" if plan.sweep.method == "bohb" else sweep.label(name)
        for game, seed in plan.pairs:
            table.add_row(name, game, str(seed), f"{each:.2f}", label)
    return table


def sweep_report(sweep: Sweep) -> Iterator[Table | str]:
    table, failures = words_table("trial", "score", "steps", "state", "setting"), []
    for name in sweep.ranked():
        trial = sweep.trials[name]
        last = trial.results[-1] if trial.results else None
        state = (
            "done"
            if len(trial.results) == sweep.plan.stages
            else "stopped"
            if trial.ended
            else "unfinished"
        )
        if last and last.failure:
            state = "failed"
            failures.append(f"{name} failed on {last.failure}")
        score = "-" if not last or last.score is None else f"{last.score:.3f}"
        steps = max(each.steps for each in last.runs.values()) if last else 0
        table.add_row(name, score, f"{steps:,}", state, sweep.label(name))
    yield table
    yield from failures
