"""What a sweep will run."""

import hashlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import Settings, fold_case, one_of
from evaluator.rules.ranges import GAMES
from procgen_kit.cluster.nodes import Node
from procgen_kit.experiment.changes import allowed_changes
from procgen_kit.experiment.experiment import Experiment, check_experiment
from procgen_kit.experiment.settings import AnyCase
from procgen_kit.experiment.space import LISTS, SearchSpace, search_spaces
from procgen_kit.plugins.catalogue import PluginRegistry

SearchSample = dict[str, Any]
"""For each open key, a number from its range or a place in its list. Tune searches over these."""

MOST_RUNS = 100_000
_GAME, _SEED = "config.env_config.env_name", "config.seed"


class SweepSettings(Settings):
    method: Annotated[Literal["random", "grid", "asha", "bohb", "pbt"], AnyCase] = "random"
    games: tuple[str, ...] = ()
    seeds: tuple[NonNegativeInt, ...] = (0,)
    samples: PositiveInt | None = None
    stages: PositiveInt | None = None
    episodes: NonNegativeInt = 0
    search_seed: NonNegativeInt = 0
    cpus_per_run: PositiveInt | None = None
    gpus_per_run: Annotated[float, Field(ge=0, le=1)] | None = None
    memory_gib_per_run: PositiveFloat = 2.5

    @field_validator("games", mode="before")
    @classmethod
    def _known_games(cls, given: Any) -> Any:
        names = given.split(",") if isinstance(given, str) else given
        if not isinstance(names, list | tuple):
            return names
        everything = [fold_case(name).strip() for name in names] == ["all"]
        return (
            GAMES if everything else tuple(dict.fromkeys(one_of("game", n, GAMES) for n in names))
        )

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_or_list(cls, given: Any) -> Any:
        if given in (0, []) or (type(given) is int and not 0 < given <= MOST_RUNS):
            raise ValueError("seeds is how many, such as 3, or which, such as [0, 1, 2].")
        return range(given) if type(given) is int else given

    @field_validator("seeds")
    @classmethod
    def _each_once(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(seeds))


class SweepPlan(Settings):
    """Two commands with the same plan are the same sweep, whatever resources they give a run."""

    name: str
    experiment: dict[str, Any]
    space: dict[str, SearchSpace]
    sweep: SweepSettings

    @property
    def short_name(self) -> str:
        sizes = {"sweep": {"cpus_per_run", "gpus_per_run", "memory_gib_per_run"}}
        return hashlib.sha256(self.model_dump_json(exclude=sizes).encode()).hexdigest()[:8]

    @property
    def is_adaptive(self) -> bool:
        """Whether its trials' fates depend on each other."""
        return self.sweep.method in ("asha", "bohb", "pbt")

    @property
    def stages(self) -> int:
        return (self.sweep.stages or 9) if self.is_adaptive else 1

    @property
    def pairs(self) -> list[tuple[str, int]]:
        return list(itertools.product(self.sweep.games, self.sweep.seeds))

    @property
    def count(self) -> int:
        """Of trials."""
        return (
            self.most_trials if self.sweep.method in ("bohb", "pbt") else len(list(self.points()))
        )

    def points(self) -> Iterator[SearchSample]:
        """Each sample is crossed with the grid, as in Tune. BOHB chooses its own instead."""
        rng, seen = random.Random(self.sweep.search_seed), set()
        for _ in range(self._samples):
            drawn = {key: _draw(each, rng) for key, each in self.space.items()}
            for places in itertools.product(*self._grid.values()):
                point = drawn | dict(zip(self._grid, places, strict=True))
                # A second of the same would be the very same runs. A population's members diverge.
                if self.sweep.method in ("bohb", "pbt") or tuple(point.values()) not in seen:
                    seen.add(tuple(point.values()))
                    yield point

    def setting(self, point: SearchSample) -> dict[str, Any]:
        """The value of each open key."""
        return {
            key: values[int(point[key])] if kind in LISTS else point[key]
            for key, (kind, values) in self.space.items()
        }

    def filled(self, setting: dict[str, Any], places: Document | None = None) -> Document:
        """The experiment with those values. `places` is where its keys came from."""
        document = replace(places or Document(None, self.name), data=self.experiment)
        for key, value in setting.items():
            document = document.replacing(key.split("."), value)
        return document

    def one_run(
        self, point: SearchSample, game: str, seed: int, places: Document | None = None
    ) -> Document:
        return self.filled(self.setting(point) | {_GAME: game, _SEED: seed}, places)

    @property
    def most_trials(self) -> int:
        return self._samples * math.prod(map(len, self._grid.values()))

    @property
    def _grid(self) -> dict[str, range]:
        grids = {k: range(len(v)) for k, (kind, v) in self.space.items() if kind == "grid_search"}
        return {} if self.sweep.method == "bohb" else grids

    @property
    def _samples(self) -> int:
        return self.sweep.samples or (8 if len(self.space) > len(self._grid) else 1)


def make_plan(
    name: str, document: Document, registry: PluginRegistry
) -> tuple[SweepPlan, list[Experiment]]:
    """The plan, and each of its trials as checked on the first game. None of them is at fault."""
    settings, document = document.section("sweep"), document.without("sweep")
    space = search_spaces(document)
    for key, own in ((_GAME, "games"), (_SEED, "seeds")):  # As Tune's users are used to write them.
        spelt, given = (
            next((k for k in space if fold_case(k) == key), None),
            document.section(*key.split(".")),
        )
        if spelt and space[spelt].kind != "grid_search":
            raise InputError(f"{given.origin}: every trial has the same {own}. Use grid_search.")
        values = space.pop(spelt).values if spelt else [given.data]
        by_flag = given.origin.startswith("--") and not settings.where(own).startswith("--")
        if (
            values != [None]
            and (settings.section(own).data is None or spelt or by_flag)
            and not settings.where(own).startswith(f"--{own}")
        ):
            settings = settings.replacing([own], values, given.origin)
    sweep = settings.read_as(SweepSettings)
    if not sweep.games:
        raise InputError(f"{document.origin}: no game is named. Add --games, or sweep.games.")
    document = document.replacing(_GAME.split("."), sweep.games[0]).without(*_SEED.split("."))
    plan = SweepPlan(name=name, experiment=document.data, space=space, sweep=sweep)
    if (runs := plan.most_trials * len(plan.pairs)) > MOST_RUNS:
        raise InputError(f"{settings.origin}: {runs:,} runs are over {MOST_RUNS:,}. Ask for fewer.")

    points = list(plan.points())
    trials = [
        check_experiment(name, plan.one_run(p, *plan.pairs[0], document), registry) for p in points
    ]
    for game in sweep.games[1:]:  # One may lack the mode.
        check_experiment(name, plan.one_run(points[0], game, 0, document), registry)
    if plan.is_adaptive:
        _check_stages(plan, trials, settings)
    if sweep.method == "pbt":
        _check_population(plan, trials[0], document, registry)
    return plan, trials


def _draw(each: SearchSpace, rng: random.Random) -> float:
    if each.kind in LISTS:
        return rng.randrange(len(each.values))
    if each.kind == "randint":
        return rng.randint(*each.values)
    if each.kind == "uniform":
        return rng.uniform(*each.values)
    return math.exp(rng.uniform(*map(math.log, each.values)))


def _check_stages(plan: SweepPlan, trials: list[Experiment], settings: Document) -> None:
    method, limits = plan.sweep.method, {each.stop.timesteps_total for each in trials}
    if not plan.space or plan.count < 2:
        raise InputError(
            f"{settings.where('method')}: {method} needs two or more trials that differ. "
            "Leave a value open, as in lr: {loguniform: [1e-4, 1e-3]}, and raise samples."
        )
    if len(limits) > 1 or not (steps := limits.pop()):
        raise InputError(f"{settings.where('method')}: {method} needs one stop.timesteps_total.")
    if steps // plan.stages < (batch := max(each.config.batch_size for each in trials)):
        raise InputError(
            f"{settings.where('stages')}: each stage has {steps // plan.stages:,} "
            f"steps, and a batch is {batch:,}. Lower sweep.stages, or raise stop.timesteps_total."
        )


def _check_population(
    plan: SweepPlan, first: Experiment, document: Document, registry: PluginRegistry
) -> None:
    """Any member may take over any other's checkpoint, and go on with other values."""
    point = next(plan.points())
    for key, (kind, values) in plan.space.items():
        keys = key.split(".")
        if (
            document.section(*keys[:-1], f"{keys[-1]}_schedule").data
            or first.config.schedule_by != "steps"
        ):
            raise InputError(
                f"{document.where(*keys)}: PBT makes its own schedule of {keys[-1]}, by steps. "
                f"Remove {keys[-1]}_schedule and schedule_by."
            )
        for value in range(len(values)) if kind in LISTS else values:
            other = plan.one_run(point | {key: value}, *plan.pairs[0], document)
            changed = check_experiment(plan.name, other, registry)
            try:
                allowed_changes(first.resolved(), changed, other, registry, same_run=True)
            except InputError:
                raise InputError(
                    f"{document.where(*keys)}: {key} cannot change within a run, so PBT cannot "
                    "search it. Give it one value, or use another method."
                ) from None


_MOST_CPUS, _MOST_ON_A_GPU = 16, 4


class Packing(NamedTuple):
    cpus: int
    gpus: float
    at_once: int

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} of a GPU" * bool(self.gpus)
        return f"Up to {self.at_once} runs at a time, each with {self.cpus} of the CPUs{gpus}"


def pack(plan: SweepPlan, nodes: list[Node]) -> Packing:
    """Runs side by side waste less than one run on many cores, so cores are shared out last."""
    s, runs, total_gpus = plan.sweep, plan.count * len(plan.pairs), sum(n.gpus for n in nodes)
    gpus = min(s.gpus_per_run or 0, total_gpus)
    if s.gpus_per_run is None and total_gpus:
        gpus = 1 / min(_MOST_ON_A_GPU, -(-runs // total_gpus))

    def room(cpus: int) -> int:
        return sum(
            int(
                min(
                    n.cpus // cpus,
                    n.memory_gib // s.memory_gib_per_run,
                    n.gpus * int(1 / gpus) if gpus else runs,
                )
            )
            for n in nodes
        )

    least = min(s.cpus_per_run or 1, max(1, *(node.cpus for node in nodes)))
    if not (at_once := min(runs, room(least))):
        raise InputError(
            f"no node has room for a run of {least} CPUs and {s.memory_gib_per_run:g} GiB. "
            "Lower sweep.memory_gib_per_run, or start a worker node."
        )
    roomy = (n for n in range(least, _MOST_CPUS + 1) if room(n) >= at_once)
    return Packing(least if s.cpus_per_run else max(roomy), gpus, at_once)


def projected_hours(experiment: Experiment, steps_per_second: float) -> float:
    """How long one run takes to reach the first of its limits."""
    stop = experiment.stop
    by_batches = stop.training_iteration and stop.training_iteration * experiment.config.batch_size
    seconds = [steps / steps_per_second for steps in (stop.timesteps_total, by_batches) if steps]
    return min([*seconds, stop.time_total_s or math.inf]) / 3600
