"""The stored result of a rollout."""

from pathlib import Path

from pydantic import Field

from evaluator.documents.document import Document
from evaluator.documents.settings import Settings
from evaluator.documents.storage import Format
from evaluator.games.settings import GameSettings
from evaluator.scoring.statistics import Estimate

ROLLOUT = Format("procgen-kit rollout", 1)


class Rollout(Settings):
    experiment: str
    checkpoint: str
    ensemble: tuple[str, ...] = ()
    """The other checkpoints that played in an ensemble with `checkpoint`."""
    trained_steps: int
    trained_on: GameSettings
    game: GameSettings
    temperature: float
    repeat_penalty: float = 0.0
    seed: int
    episodes_wanted: int
    returns: tuple[float, ...] = Field(min_length=1)
    lengths: tuple[int, ...]
    level_seeds: tuple[int, ...] = ()
    """Each episode's level. Empty under the judge, which hides the levels."""
    finished: float
    kit_version: str
    engine_sha256: str

    @property
    def mean_return(self) -> Estimate:
        return Estimate.of(self.returns)

    @property
    def score(self) -> Estimate:
        return self.mean_return.scored(self.game.score_range)

    @property
    def is_cut_short(self) -> bool:
        return len(self.returns) < self.episodes_wanted

    @property
    def caveats(self) -> list[str]:
        """List departures from the rules: an early stop, or non-standard levels or game options."""
        game = self.game
        caveats = []
        if self.is_cut_short:
            played = f"{len(self.returns)} of {self.episodes_wanted} episodes"
            caveats.append(f"cut short at {played}, which favours short episodes")
        if game.num_levels or game.start_level:
            caveats.append(f"{game.levels} only")
        standard = GameSettings(env_name=game.env_name, private_range=game.private_range)
        caveats += [
            f"{key}: {value}"
            for key, value in game
            if value != getattr(standard, key) and key not in ("num_levels", "start_level")
        ]
        return caveats

    @property
    def on_training_levels(self) -> bool:
        """Whether the agent trained on a limited set of levels, and played just those."""
        trained, played = self.trained_on, self.game
        same = (trained.num_levels, trained.start_level) == (played.num_levels, played.start_level)
        return same and trained.num_levels > 0

    def write(self, path: Path) -> None:
        ROLLOUT.write(path, self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> "Rollout":
        return Document(ROLLOUT.read(path), str(path)).read_as(cls)
