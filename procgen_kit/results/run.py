"""What is known about one run on one game."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evaluator.games.settings import GameSettings
from evaluator.rules.published import PublishedCurve, published_curves
from procgen_kit.experiment.experiment import Stop
from procgen_kit.results.measurements import Measurement

Floats = NDArray[np.float64]
STEPS, SECONDS, VALUE = 0, 1, 2  # The columns of a curve.
STEP_LIMITS = ("timesteps_total", "training_iteration")
DIAGNOSTICS = {
    "entropy": "entropy",
    "kl": "KL divergence",
    "vf_explained_var": "explained variance",
    "episode_len_mean": "episode length",
}


def game_options(settings: GameSettings) -> str:
    """Describe the options that make a game differ from the standard one, or return ""."""
    standard = {"env_name", "private_range", "distribution_mode", "num_levels", "start_level"}
    options = settings.model_dump(exclude_defaults=True, exclude=standard)
    return ", ".join(f"{key}: {str(value).lower()}" for key, value in options.items())


def empty_curve() -> Floats:
    return np.empty((0, 3))


@dataclass(frozen=True, eq=False)
class Run:
    """An agent that trained on several games has one `Run` for each, all with the same `path`."""

    path: Path
    game: str
    settings: GameSettings
    seed: int
    steps: int = 0
    train: Floats = field(default_factory=empty_curve)
    """The mean return on the training levels, as rows of (steps, seconds, value)."""
    test: Floats = field(default_factory=empty_curve)
    """The mean return of each test on unseen levels, with the same columns."""
    diagnostics: dict[str, Floats] = field(default_factory=dict)
    """A curve for each key of `DIAGNOSTICS` that the run logged."""
    finals: tuple[Measurement, ...] = ()
    """The candidates for the final returns, best first. `RunLoader` keeps only the chosen one."""
    gaps: tuple[Measurement, ...] = ()
    """The valid pairs of train and test, best first. `RunLoader` keeps at most one."""
    stop: Stop = field(default_factory=Stop)
    """The limits of training: the experiment's, or under the judge the rules'."""
    stopped_by: str | None = None
    """The key of `stop` that ended training."""
    unfinished: str | None = None
    """Why the run is not finished, such as "it was interrupted"."""
    failure: str | None = None
    """Why training failed. Such a run counts at the game's minimum return."""
    level_secret: str = ""
    """The judge's secret. Runs with the same game, seed and secret are copies of each other."""
    all_games: tuple[str, ...] = ()
    """The agent's games, if it trained on several."""
    train_is_from_tests: bool = False
    """Whether `train` holds tests on the training levels, in place of training's own episodes."""
    train_is_biased: bool = False
    """Whether `train` holds episodes on a level sampler's levels, or with epsilon exploration."""

    @property
    def returns(self) -> tuple[float, ...]:
        return self.finals[0].returns

    @property
    def basis(self) -> str:
        """The source of `returns`, as the table of returns names it."""
        return str(self.finals[0].source)

    @property
    def published(self) -> list[PublishedCurve]:
        """The published curves of this game with the same mode, options and number of levels."""
        own = self.settings
        if game_options(own):
            return []
        return published_curves(own.env_name, own.distribution_mode, own.num_levels)
