"""What a sweep will run."""

import hashlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.settings import Settings, fold, one_of
from evaluator.rules.ranges import GAMES
from procgen_kit.experiment.changes import allowed_changes
from procgen_kit.experiment.experiment import Experiment, check
from procgen_kit.experiment.settings import AnyCase
from procgen_kit.experiment.space import LISTS, Open, open_values
from procgen_kit.plugins.catalogue import Catalogue

Point = dict[str, Any]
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
        everything = [fold(name).strip() for name in names] == ["all"]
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


class Plan(Settings):
    """Two commands with the same plan are the same sweep, whatever resources they give a run."""

    name: str
    experiment: dict[str, Any]
    space: dict[str, Open]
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

    def points(self) -> Iterator[Point]:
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

    def setting(self, point: Point) -> dict[str, Any]:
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
        self, point: Point, game: str, seed: int, places: Document | None = None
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


def make_plan(name: str, document: Document, catalogue: Catalogue) -> tuple[Plan, list[Experiment]]:
    """The plan, and each of its trials as checked on the first game. None of them is at fault."""
    settings, document = document.section("sweep"), document.without("sweep")
    space = open_values(document)
    for key, own in ((_GAME, "games"), (_SEED, "seeds")):  # As Tune's users are used to write them.
        spelt, given = (
            next((k for k in space if fold(k) == key), None),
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
    plan = Plan(name=name, experiment=document.data, space=space, sweep=sweep)
    if (runs := plan.most_trials * len(plan.pairs)) > MOST_RUNS:
        raise InputError(f"{settings.origin}: {runs:,} runs are over {MOST_RUNS:,}. Ask for fewer.")

    points = list(plan.points())
    trials = [check(name, plan.one_run(p, *plan.pairs[0], document), catalogue) for p in points]
    for game in sweep.games[1:]:  # One may lack the mode.
        check(name, plan.one_run(points[0], game, 0, document), catalogue)
    if plan.is_adaptive:
        _check_stages(plan, trials, settings)
    if sweep.method == "pbt":
        _check_population(plan, trials[0], document, catalogue)
    return plan, trials


def _draw(each: Open, rng: random.Random) -> float:
    if each.kind in LISTS:
        return rng.randrange(len(each.values))
    if each.kind == "randint":
        return rng.randint(*each.values)
    if each.kind == "uniform":
        return rng.uniform(*each.values)
    return math.exp(rng.uniform(*map(math.log, each.values)))


def _check_stages(plan: Plan, trials: list[Experiment], settings: Document) -> None:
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
    plan: Plan, first: Experiment, document: Document, catalogue: Catalogue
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
            changed = check(plan.name, other, catalogue)
            try:
                allowed_changes(first.resolved(), changed, other, catalogue, same_run=True)
            except InputError:
                raise InputError(
                    f"{document.where(*keys)}: {key} cannot change within a run, so PBT cannot "
                    "search it. Give it one value, or use another method."
                ) from None
