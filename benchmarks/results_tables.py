"""Print the tables of the README and docs/results.md, from the files in benchmarks/results/.

.venv/bin/python benchmarks/results_tables.py
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from evaluator.documents.text import format_duration
from evaluator.judging.folder import EvaluationFolder
from evaluator.judging.results import GameResult
from evaluator.judging.summary import EvaluationSummary
from evaluator.rules.published import published_return
from evaluator.scoring.statistics import Estimate
from procgen_kit.results.run import VALUE, Run
from procgen_kit.results.run_loader import RunLoader

RESULTS = Path(__file__).resolve().with_name("results")
TUNED_ON = ("bigfish", "bossfight", "maze", "starpilot")
# The returns that Tumiel reported at 8M steps, on the six public games of 2020's second round.
FINALIST = {
    "bigfish": 26.28,
    "chaser": 10.79,
    "coinrun": 9.26,
    "miner": 9.78,
    "plunder": 7.45,
    "starpilot": 61.9,
}


@dataclass(frozen=True)
class JudgedRun:
    evaluation: EvaluationFolder
    result: GameResult
    repeats: tuple[Run, ...] = ()
    """Other runs of the recipe on this game, to average with this one."""

    @property
    def label(self) -> str:
        return f"{self.result.game} †" if self.result.game in TUNED_ON else self.result.game

    @property
    def step_limit(self) -> int:
        return self.evaluation.record().plan.rules.steps

    @property
    def judged(self) -> Estimate:
        """The mean return over this run and its `repeats`, or else over its episodes."""
        if not self.repeats:
            return Estimate.of(self.result.counted_returns)
        return Estimate.of([fmean(each.returns) for each in (self._run, *self.repeats)])

    @property
    def training(self) -> float:
        return fmean(each.train[-1, VALUE] for each in (self._run, *self.repeats))

    @functools.cached_property
    def _run(self) -> Run:
        return only_run(self.evaluation.path, self.result.game)

    @property
    def cpu_time(self) -> str:
        """The user and system time of a one-game evaluation, as GNU time wrote them."""
        path = self.evaluation.path / "cpu-time.txt"
        if not path.exists():
            return "not recorded"
        return format_duration(sum(map(float, path.read_text().split())))

    def published(self, steps: int) -> float:
        found = published_return(self.result.game, "sample-efficiency", steps)
        assert found is not None
        return found


Measure = Callable[[JudgedRun], float]


def only_run(folder: Path, game: str) -> Run:
    (run,) = (run for run in _runs_in(folder) if run.game == game)
    return run


@functools.cache
def _runs_in(folder: Path) -> list[Run]:
    return [run for runs in RunLoader([folder]).methods.values() for run in runs]


def judged_runs(folder: str) -> list[JudgedRun]:
    evaluations = [EvaluationFolder(p.parent) for p in (RESULTS / folder).rglob("evaluation.json")]
    runs = [JudgedRun(e, r) for e in evaluations for r in EvaluationSummary(e).results.values()]
    return sorted(runs, key=lambda run: (run.step_limit, run.result.game))


def mean_score(runs: Sequence[JudgedRun], measure: Measure) -> str:
    return f"{fmean(run.result.score_range.score(measure(run)) for run in runs):.3f}"


def judged_score(runs: Sequence[JudgedRun]) -> str:
    return mean_score(runs, lambda run: run.judged.mean)


def training(run: JudgedRun) -> float:
    return run.training


def finalist(run: JudgedRun) -> float:
    return FINALIST[run.result.game]


def published_at(steps: int) -> Measure:
    return lambda run: run.published(steps)


def millions(steps: int) -> str:
    return f"{steps / 1e6:g}M"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], f"|---|{'--:|' * (len(header) - 1)}", *lines[1:]])


def headline_table(short: Sequence[JudgedRun], full: Sequence[JudgedRun]) -> str:
    def cells(measure: Measure) -> list[str]:
        return [mean_score(runs, measure) for runs in (short, full)]

    sets = (short, full)
    rows = [
        ["**Default agent, judged**", *(f"**{judged_score(runs)}**" for runs in sets)],
        ["A 2020 finalist on a V100, judged (self-reported)", "", mean_score(full, finalist)],
        ["**Default agent, in training**", *(f"**{cell}**" for cell in cells(training))],
        ["Published PPO, in training", *cells(lambda run: run.published(run.step_limit))],
    ]
    headings = [f"{len(runs)} games at {millions(runs[0].step_limit)} steps" for runs in sets]
    return markdown(["mean score", *headings], rows)


def returns_table(runs: Sequence[JudgedRun], columns: dict[str, Measure]) -> str:
    """Give each game's judged return and `columns`, and below them the mean of their scores."""
    rows = [
        [
            f"{run.label}, mean of {len(run.repeats) + 1} runs" if run.repeats else run.label,
            judged_score([run]),
            f"{run.judged:.2f}",
            *(f"{measure(run):.2f}" for measure in columns.values()),
        ]
        for run in runs
    ]
    untuned = [run for run in runs if run.result.game not in TUNED_ON]
    for label, some in (("**mean score**", runs), ("mean score without †", untuned)):
        if len(some) > 1:
            means = [mean_score(some, measure) for measure in columns.values()]
            rows.append([label, judged_score(some), "", *means])
    return markdown(["game", "judged score", "judged return", *columns], rows)


def costs_table(runs: Sequence[JudgedRun], repeats: Sequence[JudgedRun]) -> str:
    def row(run: JudgedRun) -> list[str]:
        result, hardware = run.result, run.result.provenance["hardware"]
        return [
            f"{run.label}, other run" if run in repeats else run.label,
            f"{result.training.steps:,}",
            *(format_duration(phase.seconds) for phase in (result.training, result.rollout)),
            run.cpu_time,
            f"{result.training.peak_memory_gib:.1f}",
            f"{hardware['cpus']} × {hardware['cpu'].replace('(R)', '').removesuffix(' Processor')}",
        ]

    header = ["game", "steps", "training time", "rollout time", "CPU time"]
    return markdown([*header, "peak GiB in training", "vCPUs"], map(row, [*runs, *repeats]))


def repeats_table(repeats: Sequence[JudgedRun], others: Sequence[JudgedRun]) -> str:
    above = {(run.result.game, run.step_limit): run for run in others}

    def row(run: JudgedRun) -> list[str]:
        pair = above[run.result.game, run.step_limit], run
        judged = [f"{each.judged:.2f}" for each in pair]
        return [run.label, millions(run.step_limit), *judged, *(f"{r.training:.2f}" for r in pair)]

    header = ["game", "steps", "judged return", "in the other run"]
    return markdown([*header, "training return", "in the other run"], map(row, repeats))


def other_recipe_table(runs: Sequence[JudgedRun], default: Sequence[JudgedRun]) -> str:
    """Compare another recipe's runs with the default recipe's runs of the same games."""
    by_game = {run.result.game: run for run in default}
    others = [by_game[run.result.game] for run in runs]
    rows = [
        [
            run.result.game,
            *(judged_score([each]) for each in (run, other)),
            f"{run.judged:.2f}",
            f"{run.training:.2f}",
            f"{run.published(run.step_limit):.2f}",
        ]
        for run, other in zip(runs, others, strict=True)
    ]
    rows.append(["**mean score**", judged_score(runs), judged_score(others), "", "", ""])
    header = ["game", "judged score", "`cpu`'s judged score", "judged return", "training return"]
    return markdown([*header, "published PPO's training return"], rows)


def tables() -> list[str]:
    short, full, repeats = map(judged_runs, ("cpu-1m", "cpu-8m", "cpu-repeats"))
    at_1m: dict[str, Measure] = {
        "training return": training,
        "published PPO's training return at 1M": published_at(1_000_000),
        "at 4M": published_at(4_000_000),
        "at 8M": published_at(8_000_000),
    }
    at_8m: dict[str, Measure] = {
        "finalist's judged return": finalist,
        "training return": training,
        "published PPO's training return": published_at(8_000_000),
    }
    others = tuple(
        only_run(RESULTS / name, "starpilot")
        for name in ("cpu-repeats/8m-starpilot", "cpu-unjudged")
    )
    means = [replace(r, repeats=others) if r.result.game == "starpilot" else r for r in full]
    return [
        headline_table(short, means),
        returns_table(short, at_1m),
        returns_table(means, at_8m),
        costs_table(full, [run for run in repeats if run.step_limit == 8_000_000]),
        repeats_table(repeats, [*short, *full]),
        other_recipe_table(judged_runs("attention-1m"), short),
        other_recipe_table(judged_runs("attention-8m"), full),
    ]


if __name__ == "__main__":
    print("\n\n".join(tables()))
