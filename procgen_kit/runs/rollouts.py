"""The stored result of playing a checkpoint."""

from pathlib import Path

from pydantic import Field

from evaluator.documents.document import Document
from evaluator.documents.settings import Settings
from evaluator.documents.storage import Format
from evaluator.games.settings import GameSettings
from evaluator.scoring.estimates import Estimate

ROLLOUT = Format("procgen-kit rollout", 1)


class Rollout(Settings):
    experiment: str
    checkpoint: str
    ensemble: tuple[str, ...] = ()
    """The checkpoints that played beside that one."""
    trained_steps: int
    trained_on: GameSettings
    game: GameSettings
    temperature: float
    seed: int
    episodes_wanted: int
    returns: tuple[float, ...] = Field(min_length=1)
    lengths: tuple[int, ...]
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
    def caveats(self) -> list[str]:
        """Each way in which this score is not the one that the rules define."""
        game, caveats = self.game, []
        if len(self.returns) < self.episodes_wanted:
            played = f"{len(self.returns)} of {self.episodes_wanted} episodes"
            caveats.append(f"cut short at {played}, which favours short ones")
        if game.num_levels:
            caveats.append(f"{game.levels} only")
        standard = GameSettings(env_name=game.env_name, private_range=game.private_range)
        caveats += [
            f"{key}: {value}"
            for key, value in game
            if value != getattr(standard, key) and key not in ("num_levels", "start_level")
        ]
        return caveats

    def write(self, path: Path) -> None:
        ROLLOUT.write(path, self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> "Rollout":
        return Document(ROLLOUT.read(path), str(path)).read_as(cls)
