"""What the terminal shows of a sweep: its plan before it runs, and its results afterwards."""

from collections.abc import Iterator
from pathlib import Path

from rich.table import Table

from evaluator.documents.text import pluralise
from evaluator.scoring.statistics import score_difference
from procgen_kit.reports.tables import text_table
from procgen_kit.sweeps.plan import SweepPlan
from procgen_kit.sweeps.record import Sweep, TrialRecord, trial_name


def describe_plan(plan: SweepPlan) -> str:
    stages = f", by {plan.sweep.method} in {plan.stages} stages" if plan.is_adaptive else ""
    sizes = {
        "setting": plan.num_trials,
        "game": len(plan.sweep.games),
        "seed": len(plan.sweep.seeds),
    }
    product = " × ".join(pluralise(size, noun) for noun, size in sizes.items())
    return f"{plan.name}: {product} = {pluralise(plan.num_trials * len(plan.pairs), 'run')}{stages}"


def runs_table(plan: SweepPlan, hours: list[float]) -> Table:
    """List every planned run. `hours` holds the estimated duration of one run of each trial."""
    trials = {trial_name(i): TrialRecord(point=point) for i, point in enumerate(plan.points())}
    sweep = Sweep(Path(), plan, trials)
    table = text_table("trial", "game", "seed", "hours", "setting")
    for name, each in zip(trials, hours, strict=True):
        label = "chosen during the sweep" if plan.sweep.method == "bohb" else sweep.label(name)
        for game, seed in plan.pairs:
            table.add_row(name, game, str(seed), f"{each:.2f}", label)
    return table


def sweep_report(sweep: Sweep) -> Iterator[Table | str]:
    table = text_table("trial", "score", "steps", "state", "setting")
    failures = []
    for name in sweep.ranked():
        trial = sweep.trials[name]
        last = trial.results[-1] if trial.results else None
        if last and last.failure:
            state = "failed"
            failures.append(f"{name} failed on {last.failure}")
        elif len(trial.results) == sweep.plan.stages:
            state = "done"
        else:
            state = "stopped" if trial.ended else "unfinished"
        score = "-" if not last or last.score is None else f"{last.score:.3f}"
        steps = max(each.steps for each in last.runs.values()) if last else 0
        table.add_row(name, score, f"{steps:,}", state, sweep.label(name))
    yield table
    if keys := sweep.unlike_keys:
        yield f"The trials are not ranked, because they differ in {', '.join(keys)}."
    else:
        yield from _describe_lead(sweep)
    yield from failures


def _describe_lead(sweep: Sweep) -> Iterator[str]:
    """Compare the best trial with the runner-up, at the last stage that both completed."""
    if len(names := sweep.ranked()[:2]) < 2:
        return
    stages = list(zip(*(sweep.trials[name].results for name in names), strict=False))
    if not stages or any(each.score is None for each in stages[-1]):
        return
    best, runner_up = stages[-1]
    lead = score_difference(runner_up.run_scores, best.run_scores)
    text = f"{names[0]} leads {names[1]} by {lead:.3f}"
    if lead.low is None:
        yield f"{text}, which may be within the noise: telling needs more seeds or games."
    elif lead.verdict != "undecided":
        yield f"{text} (95% interval), which is more than the noise between training runs."
    else:
        yield f"{text} (95% interval), which is within the noise between training runs."
