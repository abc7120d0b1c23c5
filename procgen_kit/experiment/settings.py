"""The `config` keys that all algorithms share. Keys that RLlib also has use RLlib's names."""

import difflib
import inspect
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationInfo,
    field_validator,
    model_validator,
)

from evaluator.documents.errors import InputError
from evaluator.documents.settings import Settings, fold_case, one_of
from evaluator.games.settings import GameSettings, check_game_has_mode
from evaluator.rules.ranges import GAMES
from procgen_kit.experiment.listed import LevelSamplerEntry, RewardTransforms, Wrappers

AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
"""Use as `Annotated[Literal[...], AnyCase]` to make a choice case-insensitive."""
_none_as_empty = BeforeValidator(lambda value: {} if value is None else value)
Auto = Annotated[Literal["auto"], AnyCase]
Fraction = Annotated[float, Field(ge=0, le=1)]
TEST_INTERVALS = ("evaluation_interval", "evaluation_interval_steps")
Points = tuple[tuple[NonNegativeFloat, NonNegativeFloat], ...]


def _check_order(points: Points) -> Points:
    times = [time for time, _ in points]
    if not times or times != sorted(set(times)):
        raise ValueError("a schedule lists [time, value] pairs in order: [[0, 5e-4], [8e6, 0]].")
    return points


Schedule = Annotated[Points, AfterValidator(_check_order)]
"""Piecewise-linear `[time, value]` points. The value is constant outside their range."""

FractionSchedule = Annotated[
    tuple[tuple[NonNegativeFloat, Fraction], ...], AfterValidator(_check_order)
]
"""A `Schedule` whose values are from 0 to 1."""

EpsilonStyle = Annotated[Literal["tensorflow", "torch"], AnyCase]
"""Whether Adam adds epsilon before (TensorFlow) or after (torch) its bias correction."""


def parse_games(given: Any) -> tuple[str, ...]:
    """Read `all`, a list of games, or their names joined by `+` or commas."""
    names = re.split("[+,]", given) if isinstance(given, str) else given
    if not names:
        raise ValueError("env_name is an empty list. Name one game or several.")
    if [fold_case(name).strip() for name in names] == ["all"]:
        return GAMES
    games = tuple(one_of("game", name, GAMES) for name in names)
    if repeated := [game for game in games if games.count(game) > 1]:
        raise ValueError(f"env_name lists {repeated[0]} twice. List each game once.")
    return games


def misspelt_game_key(key: str) -> str | None:
    """Return the key of the game's that `key` is very nearly, if any."""
    return next(iter(difflib.get_close_matches(key, GameSettings.model_fields, cutoff=0.9)), None)


class EnvConfig(GameSettings):
    """The settings of one game or several, plus any extra keys for a custom env creator."""

    model_config = ConfigDict(extra="allow")
    FILLED_IN: ClassVar = ("rollout", "return_min", "return_blind", "return_max")

    env_name: str | tuple[str, ...]  # type: ignore[assignment]

    @field_validator("env_name", mode="before")
    @classmethod
    def _check_game(cls, name: Any, info: ValidationInfo) -> Any:
        if info.data.get("private_range") or not isinstance(name, str | list | tuple):
            return super()._check_game(name, info)
        games = parse_games(name)
        return games if len(games) > 1 else games[0]

    @field_validator("distribution_mode")
    @classmethod
    def _check_mode_of_each_game(cls, mode: str, info: ValidationInfo) -> str:
        if isinstance(games := info.data.get("env_name"), tuple):
            for game in games:
                check_game_has_mode(game, mode)
        return mode

    @property
    def games(self) -> tuple[str, ...]:
        return (self.env_name,) if isinstance(self.env_name, str) else self.env_name

    @property
    def games_label(self) -> str:
        """A short name for the games, for use in a message or a folder's name."""
        return "+".join(self.games) if len(self.games) <= 4 else f"{len(self.games)}-games"

    def for_game(self, game: str) -> Self:
        return self.model_copy(update={"env_name": game})

    @property
    def game(self) -> GameSettings:
        """The engine's settings. With several games, use `for_game` first."""
        return GameSettings(**{key: getattr(self, key) for key in GameSettings.model_fields})

    @property
    def own_options(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        return {key: value for key, value in extra.items() if key not in self.FILLED_IN}


class ModelConfig(Settings):
    custom_model: str = "impala_cnn_torch"
    custom_model_config: Annotated[dict[str, Any], _none_as_empty] = Field(default_factory=dict)
    max_seq_len: PositiveInt = 32  # The maximum length of backpropagation through time.
    rllib_options: Annotated[dict[str, Any], _none_as_empty] = Field(default_factory=dict)


class AlgorithmSettings(Settings):
    """The keys documented in docs/experiments.md. Subclass this to add an algorithm's own keys."""

    FIXED_ON_RESUME: ClassVar[tuple[str, ...]] = ()
    """Keys that determine the structure of the saved state, and so cannot change on resuming."""
    PERIODS: ClassVar[tuple[str, ...]] = ()
    """Keys that schedule extra work every N batches. `fit` sets them to 1 to measure that work."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Keep the keys that each base fixes, so that settings classes can be combined."""
        super().__init_subclass__(**keywords)
        for name in inspect.get_annotations(cls):
            if isinstance(vars(AlgorithmSettings).get(name), property):
                raise InputError(
                    f"{cls.__name__}.{name} would be ignored, because the kit computes {name}. "
                    f'Rename the field. To keep its key in YAML, give it Field(alias="{name}").'
                )
        lists = (vars(base).get("FIXED_ON_RESUME", ()) for base in reversed(cls.__mro__))
        cls.FIXED_ON_RESUME = tuple(dict.fromkeys(key for keys in lists for key in keys))

    env_config: EnvConfig
    wrappers: Wrappers = ()
    reward_transforms: RewardTransforms = ()
    level_sampler: LevelSamplerEntry = None
    model: ModelConfig = ModelConfig()
    callbacks: str | None = None
    seed: NonNegativeInt | None = None

    num_envs_per_env_runner: PositiveInt = 64
    rollout_fragment_length: PositiveInt = 256
    train_batch_size: PositiveInt | None = Field(None, exclude=True)

    normalize_rewards: bool = False
    reward_norm_gamma: Fraction = 0.99
    clip_rewards: PositiveFloat | StrictBool | None = None

    lr: NonNegativeFloat = 5e-4
    lr_schedule: Schedule | None = None
    schedule_by: Annotated[Literal["steps", "seconds", "budget"], AnyCase] = "steps"

    evaluation_interval: PositiveInt | None = None
    evaluation_interval_steps: PositiveInt | None = None
    evaluation_duration: PositiveInt = 64
    metrics_num_episodes_for_smoothing: PositiveInt = 100

    framework: Annotated[Literal["torch"], AnyCase] = "torch"
    num_env_runners: NonNegativeInt = 0
    num_cpus_for_main_process: PositiveInt | Auto = "auto"
    num_gpus: Fraction | Auto = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase] = "auto"
    micro_batch_size: PositiveInt | Auto | None = "auto"
    channels_last: bool = True
    cpu_kernels: bool = True
    cuda_graphs: bool = False
    overlap_sampling: bool = False

    @property
    def num_envs(self) -> int:
        return self.num_envs_per_env_runner * max(1, self.num_env_runners)

    @property
    def fragments(self) -> int:
        """The number of rollout fragments that each env contributes to one batch."""
        return 1

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.rollout_fragment_length * self.fragments

    def unused_keys(self) -> dict[str, str]:
        """Map each key that other settings switch off to the reason. Setting it prints a note."""
        if self.normalize_rewards:
            return {}
        return {"reward_norm_gamma": "normalize_rewards is false"}

    @model_validator(mode="before")
    @classmethod
    def _fragment_from_batch(cls, given: Any) -> Any:
        """Derive an absent or `auto` `rollout_fragment_length` from `train_batch_size`."""
        if not isinstance(given, dict):
            return given
        values = {fold_case(key): value for key, value in given.items()}
        if fold_case(values.get("rollout_fragment_length", "auto")) != "auto":
            return given
        given = {key: given[key] for key in given if fold_case(key) != "rollout_fragment_length"}
        default = cls.model_fields["num_envs_per_env_runner"].default
        per_runner = values.get("num_envs_per_env_runner", default)
        match values.get("train_batch_size"), per_runner, values.get("num_env_runners", 0):
            case (int(size) | float(size), int(envs) | float(envs), int(runners)) if envs >= 1:
                given["rollout_fragment_length"] = max(1, size // (envs * max(1, runners)))
        return given

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if self.train_batch_size not in (None, self.batch_size):
            raise ValueError(
                f"train_batch_size is {self.train_batch_size}, but the number of envs × "
                f"rollout_fragment_length is {self.num_envs} × {self.rollout_fragment_length} = "
                f"{self.batch_size}. Change or remove it."
            )
        return self
