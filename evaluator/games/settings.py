"""Which game is played, on which levels, and how it is drawn."""

import re
from typing import Any, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from evaluator.documents.errors import suggestion
from evaluator.documents.settings import Settings, one_of
from evaluator.rules.ranges import GAMES, ScoreRange, score_range
from evaluator.rules.rules import Rules

LEVELS = 2**31 - 1

# The engine aborts the whole process on a mode that the game lacks, so it is checked first.
GAMES_BY_MODE = {
    "easy": GAMES,
    "hard": GAMES,
    "extreme": ("chaser", "dodgeball", "leaper", "starpilot"),
    "memory": ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner"),
    "exploration": (
        "caveflyer",
        "climber",
        "coinrun",
        "heist",
        "jumper",
        "leaper",
        "maze",
        "ninja",
    ),
}


class GameSettings(Settings):
    """The engine's own options, by its names. Its default mode is hard; the rules' is easy."""

    private_range: ScoreRange | None = Field(default=None, exclude_if=lambda given: given is None)
    """A grader's private game has no published range, and brings its own."""
    env_name: str
    distribution_mode: str = "easy"
    num_levels: int = Field(default=0, ge=0, le=LEVELS)
    start_level: int = Field(default=0, ge=0, lt=LEVELS)
    use_sequential_levels: bool = False
    center_agent: bool = True
    paint_vel_info: bool = False
    use_backgrounds: bool = True
    use_generated_assets: bool = False
    use_monochrome_assets: bool = False
    restrict_themes: bool = False

    @field_validator("env_name", mode="before")
    @classmethod
    def _known_game(cls, name: Any, info: ValidationInfo) -> Any:
        if info.data.get("private_range") and re.fullmatch(r"\w+", str(name)):
            return str(name).lower()
        return one_of("game", name, GAMES)

    @field_validator("private_range")
    @classmethod
    def _range_in_order(cls, given: ScoreRange | None) -> ScoreRange | None:
        if given and not given.return_min <= given.return_blind < given.return_max:
            raise ValueError("a range needs return_min <= return_blind < return_max.")
        return given

    @field_validator("distribution_mode", mode="before")
    @classmethod
    def _mode_of_this_game(cls, name: Any, info: ValidationInfo) -> str:
        mode, game = one_of("distribution_mode", name, GAMES_BY_MODE), info.data.get("env_name")
        if game in GAMES and game not in GAMES_BY_MODE[mode]:
            modes = ", ".join(other for other, games in GAMES_BY_MODE.items() if game in games)
            raise ValueError(f"{game} has no {mode} distribution_mode. Choose from: {modes}.")
        return mode

    @model_validator(mode="after")
    def _levels_exist(self) -> Self:
        if self.start_level + self.num_levels > LEVELS:
            raise ValueError(f"start_level + num_levels is past the last level, {LEVELS:,}.")
        return self

    @classmethod
    def by_rules(cls, rules: Rules, game: str, training: bool) -> Self:
        levels = rules.training_levels if training else 0
        return cls(env_name=game, distribution_mode=rules.distribution_mode, num_levels=levels)

    @property
    def score_range(self) -> ScoreRange:
        return self.private_range or score_range(self.env_name, self.distribution_mode)

    @property
    def levels(self) -> str:
        """The set of levels, in words."""
        if self.num_levels == 0:
            return "all levels"
        return f"levels {self.start_level:,} to {self.start_level + self.num_levels - 1:,}"


class PrivateGame(GameSettings):
    """A game that an organiser adds. Its agents learn only its range."""

    private_range: ScoreRange
    weight: PositiveFloat = 1.0
    """In the mean score, where each public game has 1."""
    engine: str | None = None
    """A folder that holds the organiser's own `procgen` and `gym3` packages."""

    @field_validator("num_levels")
    @classmethod
    def _levels_by_track(cls, given: int) -> int:
        if given:  # Rollout would meet the levels that training saw.
            raise ValueError("the track sets a private game's num_levels. Leave it out.")
        return given

    @model_validator(mode="after")
    def _in_its_engine(self) -> Self:
        if not self.engine and self.env_name not in GAMES:
            raise ValueError(
                f"OpenAI's engine has no game named {self.env_name!r}. "
                f"{suggestion(self.env_name, GAMES)} Or name your own build in `engine`."
            )
        return self

    def played(self, rules: Rules, training: bool) -> GameSettings:
        levels = rules.training_levels if training else 0
        own = self.model_dump(exclude={"weight", "engine"})
        return GameSettings.model_validate(own | {"num_levels": levels})

    def told(self, rules: Rules, training: bool) -> GameSettings:
        levels = rules.training_levels if training else 0
        return GameSettings(env_name="private", private_range=self.private_range, num_levels=levels)
