"""The rules of an evaluation: a named preset, or a YAML file that extends one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError, suggestion
from evaluator.documents.parser import read_yaml
from evaluator.documents.settings import Settings, fold_case, one_of
from evaluator.rules.ranges import GAMES

TRACKS = ("sample-efficiency", "generalization")
CPU_INSTANCE = "m5.xlarge"
_HERE = Path(__file__).parent
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600}


def _seconds(given: Any) -> Any:
    if isinstance(given, str) and (match := re.fullmatch(r"([\d.]+) ?(s|m|min|h)", given.lower())):
        return float(match[1]) * _UNITS[match[2]]
    return given


Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds)]
"""A number of seconds, or text such as `90s`, `30m` or `2h`."""


class Gpu(Settings):
    name: str
    memory_gib: PositiveFloat
    tflops: PositiveFloat


class Instance(Settings):
    name: str = "custom"
    vcpus: PositiveInt
    memory_gib: PositiveFloat
    gpu: Gpu | None = None


class Rules(Settings):
    games: tuple[str, ...] = Field(min_length=1)
    track: str
    seeds: PositiveInt
    distribution_mode: str
    generalization_levels: int = Field(gt=0, lt=2**31)
    steps: PositiveInt
    train_time: Seconds
    episodes: PositiveInt
    rollout_time: Seconds
    rollout_wall_factor: float = Field(ge=1)
    grace_time: Seconds
    setup_time: Seconds
    instance: Instance
    max_envs: PositiveInt
    max_file_mb: PositiveFloat
    max_log_mb: PositiveFloat
    share_host: bool

    @field_validator("games", mode="before")
    @classmethod
    def _known_games(cls, given: Any) -> Any:
        names = given.replace(",", " ").split() if isinstance(given, str) else given
        if not isinstance(names, list | tuple):
            return given
        if [fold_case(name) for name in names] == ["all"]:
            return GAMES
        return sorted({one_of("game", name, GAMES) for name in names})

    @field_validator("track", mode="before")
    @classmethod
    def _known_track(cls, name: Any) -> str:
        return one_of("track", name, TRACKS)

    @field_validator("distribution_mode", mode="before")
    @classmethod
    def _mode_with_ranges(cls, name: Any) -> str:
        return one_of("distribution_mode", name, ("easy", "hard"))

    @field_validator("instance", mode="before")
    @classmethod
    def _named_instance(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        instances = read_yaml(_HERE / "instances.yaml").data
        name = one_of("instance", given, instances)
        return {"name": name, **instances[name]}

    @property
    def training_levels(self) -> int:
        """0 is all of them."""
        return self.generalization_levels if self.track == "generalization" else 0

    @property
    def longest_game_seconds(self) -> float:
        rollout = self.rollout_time * self.rollout_wall_factor
        return self.train_time + rollout + 2 * self.grace_time

    def departures(self) -> list[str]:
        """Each way in which a score under these rules is not one under the competition's."""
        full = load_rules("full")
        found = [f"{len(self.games)} of {len(full.games)} games"] * (self.games != full.games)
        keys = ["steps", "train_time", "episodes", "rollout_time", "distribution_mode"]
        keys += ["grace_time", "rollout_wall_factor", "max_file_mb"]
        keys += ["generalization_levels"] * (self.track == "generalization")
        for key in keys:
            if (ours := getattr(self, key)) != (theirs := getattr(full, key)):
                found.append(f"{key} {_plain(ours)} in place of {_plain(theirs)}")
        named = read_yaml(_HERE / "instances.yaml").data.get(self.instance.name)
        if not named or self.instance != Instance(name=self.instance.name, **named):
            found.append("an instance of its own")
        return found


def _plain(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:,.12g}"


def load_rules(preset: str, flags: Mapping[str, tuple[Any, str]] | None = None) -> Rules:
    """The preset with that name or in that file. `flags` holds keys' values and places."""
    document = _extended(preset, Path(), "--preset", seen=())
    for key, (value, place) in (flags or {}).items():
        document = document.replacing([key], value, place)
    return document.read_as(Rules)


def _extended(name: str, beside: Path, place: str, seen: tuple[Path, ...]) -> Document:
    presets, path = read_yaml(_HERE / "presets.yaml"), beside / name
    if fold_case(name) in presets.data:
        own = presets.section(name)
        if not own.section("extends").data:
            return own
    elif not path.is_file():
        raise InputError(f"{place}: no preset or file {name!r}. {suggestion(name, presets.data)}")
    elif path.resolve() in seen:
        raise InputError(f"{place}: {name} ends up extending itself. Extend a preset instead.")
    else:
        own, seen = read_yaml(path), (*seen, path.resolve())
    return extending(own, path.parent, seen)


def extending(own: Document, beside: Path, seen: tuple[Path, ...] = ()) -> Document:
    """The keys of `own`, over those of the preset or the file that it `extends`."""
    if not isinstance(own.data, dict):
        raise InputError(f"{own.origin}: rules are `key: value` lines, such as `steps: 1e6`.")
    base = str(own.section("extends").data or "full")
    document = _extended(base, beside, own.where("extends"), seen)
    for key, value in own.data.items():
        if fold_case(key) != "extends":
            document = document.replacing([str(key)], value, own.where(key))
    return document
