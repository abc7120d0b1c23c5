"""Which game is played, on which levels, and how it is drawn."""

from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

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
    def _known_game(cls, name: Any) -> str:
        return one_of("game", name, GAMES)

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
        return score_range(self.env_name, self.distribution_mode)

    @property
    def levels(self) -> str:
        """The set of levels, in words."""
        if self.num_levels == 0:
            return "all levels"
        return f"levels {self.start_level:,} to {self.start_level + self.num_levels - 1:,}"
