"""Game settings: which game is played, on which levels, and how it is rendered."""

import re
from typing import Any, Self

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from evaluator.documents.errors import suggestion
from evaluator.documents.settings import Settings, one_of
from evaluator.rules.ranges import GAMES, ScoreRange, score_range
from evaluator.rules.rules import Rules

MAX_LEVELS = 2**31 - 1
_EXPLORATION = ("caveflyer", "climber", "coinrun", "heist", "jumper", "leaper", "maze", "ninja")

# The games that support each mode. The engine aborts the process on an unsupported mode.
GAMES_BY_MODE = {
    "easy": GAMES,
    "hard": GAMES,
    "extreme": ("chaser", "dodgeball", "leaper", "starpilot"),
    "memory": ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner"),
    "exploration": _EXPLORATION,
}


def check_game_has_mode(game: object, mode: str) -> None:
    if game in GAMES and game not in GAMES_BY_MODE[mode]:
        modes = ", ".join(other for other, games in GAMES_BY_MODE.items() if game in games)
        raise ValueError(f"{game} has no {mode} distribution_mode. Choose from: {modes}.")


class GameSettings(Settings):
    """Procgen's env options. The default mode is easy, as in the rules; Procgen's is hard."""

    private_range: ScoreRange | None = Field(default=None, exclude_if=lambda given: given is None)
    """The score range of a grader's private game, which has no published range."""
    env_name: str
    distribution_mode: str = "easy"
    num_levels: int = Field(default=0, ge=0, le=MAX_LEVELS)
    start_level: int = Field(default=0, ge=0, lt=MAX_LEVELS)
    use_sequential_levels: bool = False
    center_agent: bool = True
    paint_vel_info: bool = False
    use_backgrounds: bool = True
    use_generated_assets: bool = False
    use_monochrome_assets: bool = False
    restrict_themes: bool = False

    @field_validator("env_name", mode="before")
    @classmethod
    def _check_game(cls, name: Any, info: ValidationInfo) -> Any:
        if info.data.get("private_range") and re.fullmatch(r"\w+", str(name)):
            return str(name).lower()
        return one_of("game", name, GAMES)

    @field_validator("private_range")
    @classmethod
    def _check_range_order(cls, given: ScoreRange | None) -> ScoreRange | None:
        if given and not given.return_min <= given.return_blind < given.return_max:
            raise ValueError("a range needs return_min <= return_blind < return_max.")
        return given

    @field_validator("distribution_mode", mode="before")
    @classmethod
    def _check_mode(cls, name: Any, info: ValidationInfo) -> str:
        mode = one_of("distribution_mode", name, GAMES_BY_MODE)
        check_game_has_mode(info.data.get("env_name"), mode)
        return mode

    @model_validator(mode="after")
    def _check_level_range(self) -> Self:
        if self.level_range.stop > MAX_LEVELS:
            raise ValueError(
                f"start_level + num_levels exceeds the number of levels, {MAX_LEVELS:,}."
            )
        return self

    @classmethod
    def by_rules(cls, rules: Rules, game: str, training: bool) -> Self:
        levels = rules.training_levels if training else 0
        return cls(env_name=game, distribution_mode=rules.distribution_mode, num_levels=levels)

    @property
    def score_range(self) -> ScoreRange:
        return self.private_range or score_range(self.env_name, self.distribution_mode)

    def on_level(self, level: int) -> Self:
        return self.model_copy(update={"start_level": level, "num_levels": 1})

    @property
    def level_range(self) -> range:
        end = self.start_level + self.num_levels if self.num_levels else MAX_LEVELS
        return range(self.start_level, end)

    @property
    def levels(self) -> str:
        """A description of the level set, such as "levels 0 to 199"."""
        if self.num_levels == 0:
            return f"levels {self.start_level:,} and above" if self.start_level else "all levels"
        if self.num_levels == 1:
            return f"level {self.start_level}"
        return f"levels {self.start_level:,} to {self.level_range[-1]:,}"


class PrivateGame(GameSettings):
    """A secret game added by an organiser. Agents are told only its score range."""

    private_range: ScoreRange
    weight: PositiveFloat = 1.0
    """This game's weight in the mean score. Each public game has weight 1."""
    engine: str | None = None
    """The folder that holds the organiser's custom `procgen` and `gym3` packages."""

    @field_validator("num_levels")
    @classmethod
    def _reject_num_levels(cls, given: int) -> int:
        if given:  # `server_settings` would silently replace this value with the track's.
            raise ValueError("the track sets a private game's num_levels. Remove that key.")
        return given

    @model_validator(mode="after")
    def _check_engine_has_game(self) -> Self:
        if not self.engine and self.env_name not in GAMES:
            raise ValueError(
                f"OpenAI's engine has no game named {self.env_name!r}. "
                f"{suggestion(self.env_name, GAMES)} For a custom game, set `engine` to your build."
            )
        return self

    def server_settings(self, rules: Rules, training: bool) -> GameSettings:
        levels = rules.training_levels if training else 0
        options = self.model_dump(exclude={"weight", "engine"})
        return GameSettings.model_validate(options | {"num_levels": levels})

    def agent_settings(self, rules: Rules, training: bool) -> GameSettings:
        """Return the settings shown to the agent, which hide the game's name and options."""
        levels = rules.training_levels if training else 0
        return GameSettings(env_name="private", private_range=self.private_range, num_levels=levels)
