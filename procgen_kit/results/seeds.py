"""Choose which of a method's runs count as its seeds, and the one source of their returns."""

import math
from dataclasses import replace

from evaluator.documents.text import pluralise
from procgen_kit.results.measurements import Measurement, Source, SourceKind, commonest_source
from procgen_kit.results.run import STEP_LIMITS, Run


def choose_seeds(name: str, runs: list[Run], notes: list[str]) -> list[Run]:
    """Return the runs that count, each with one measurement. Add a note for all that is dropped."""
    failed, runs = [r for r in runs if r.failure], [r for r in runs if not r.failure]
    if judged := [run for run in runs if run.finals[0].source.kind is SourceKind.JUDGE]:
        reasons = {run: "the judge has no result for it yet" for run in runs if run not in judged}
        runs = _leave_out(runs, reasons, notes)
    elif finished := [run for run in runs if not run.unfinished]:
        reasons = {run: why for run in runs if (why := _why_cut_short(run, finished))}
        runs = _leave_out(runs, reasons, notes)
    # Evaluations that reuse a run each hold a copy of it, which needs no note.
    runs = _leave_out(runs, _duplicates(runs), [] if judged else notes)
    runs = _with_one_source(name, runs, notes)
    return _with_one_gap_source([*runs, *_count_failures(failed, runs, notes)])


def _count_failures(failed: list[Run], others: list[Run], notes: list[str]) -> list[Run]:
    """Leaving out a seed that diverged would flatter its method, so give it the minimum return."""
    source = others[0].finals[0].source if others else Source(SourceKind.FAILURES)
    taken = {(run.game, run.seed) for run in others}
    counted = []
    for run in failed:
        if (run.game, run.seed) in taken:
            notes.append(f"{run.path} is left out: it failed, and another run has its seed.")
            continue
        taken.add((run.game, run.seed))
        notes.append(f"{run.path} failed, and counts at the minimum return: {run.failure}")
        final = Measurement(source, (run.settings.score_range.return_min,), run.steps)
        counted.append(replace(run, finals=(final,), gaps=(), unfinished=None))
    return counted


def _leave_out(runs: list[Run], reasons: dict[Run, str], notes: list[str]) -> list[Run]:
    notes += [f"{run.path} is left out: {why}." for run, why in reasons.items()]
    return [run for run in runs if run not in reasons]


def _why_cut_short(run: Run, finished: list[Run]) -> str | None:
    if run.unfinished or run.stopped_by in STEP_LIMITS:
        return run.unfinished
    seeds = [other for other in finished if other.game == run.game]
    if run.stopped_by == "time_total_s" and any(s.stopped_by in STEP_LIMITS for s in seeds):
        return f"the clock ended it at {run.steps:,} steps, but another seed reached the step limit"
    if any(other.steps > run.steps and _limit(other, run) > _limit(run, run) for other in seeds):
        return f"its stop.{run.stopped_by} is smaller than another seed's"
    return None


def _limit(run: Run, ended: Run) -> float:
    """Return `run`'s value for the key of `stop` that ended the run `ended`."""
    limit = getattr(run.stop, str(ended.stopped_by), None)
    return math.inf if limit is None else float(limit)


def _duplicates(runs: list[Run]) -> dict[Run, str]:
    """Find copies and restarts. Of the runs with one game and seed, only the longest is kept."""
    longest: dict[tuple[str, int, str], Run] = {}
    for run in sorted(runs, key=lambda run: (-run.steps, -len(run.finals))):
        longest.setdefault((run.game, run.seed, run.level_secret), run)
    kept = set(longest.values())
    return {run: "another run has its game and seed" for run in runs if run not in kept}


def _with_one_source(name: str, runs: list[Run], notes: list[str]) -> list[Run]:
    source = commonest_source([run.finals for run in runs])
    kept = {run: tuple(each for each in run.finals if each.source == source) for run in runs}
    reasons = {run: f"it has no returns from {source}" for run in runs if not kept[run]}
    runs = _leave_out(runs, reasons, notes)
    if any(m.too_few_episodes and m.source != source for run in runs for m in run.finals):
        notes.append(
            f"{name}: a rollout of only a few episodes is set aside for returns from {source}. "
            "To score by a rollout, play more: ./run.sh --rollout --episodes 1000."
        )
    if better := [run.basis for run in runs if run.finals[0].source != source]:
        notes.append(
            f"{name}: final returns are from {source}, the best source that all its runs have. "
            f"This sets aside {' and '.join(dict.fromkeys(better))}, "
            f"in {len(better)} of {pluralise(len(runs), 'run')}."
        )
    return [replace(run, finals=kept[run]) for run in runs]


def _with_one_gap_source(runs: list[Run]) -> list[Run]:
    source = commonest_source([run.gaps for run in runs])
    kept = {run: tuple(each for each in run.gaps if each.source == source) for run in runs}
    complete = all(kept.values())
    return [replace(run, gaps=kept[run] if complete else ()) for run in runs]
