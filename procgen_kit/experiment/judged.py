"""What becomes of an experiment under the judge, whose rules fix the game and its levels."""

from contextlib import closing

from evaluator.documents.document import Document, Keys
from evaluator.games.library import under_judge
from evaluator.games.settings import GameSettings
from evaluator.proxy.remote import RemoteSource
from procgen_kit.experiment.experiment import Stop

_PLACE = "the judge's rules"


def overruled_settings(document: Document, game: GameSettings) -> list[str]:
    """A line for each of the experiment's settings that works only outside the judge."""
    lines = []
    for key, value in game:
        own = document.section("config", "env_config", key)
        if (
            key != "env_name"
            and own.data is not None
            and str(own.data).lower() != str(value).lower()
        ):
            lines.append(f"{own.origin}: under the judge, {key} is {value}, not {own.data}.")
    if (interval := document.section("config", "evaluation_interval")).data:
        lines.append(f"{interval.origin}: under the judge, there is no test on unseen levels.")
    return lines


def apply_judge_rules(document: Document) -> tuple[Document, list[str]]:
    """`document` with the judge's terms in it, if there is a judge, and what they overruled."""
    if not under_judge():
        return document, []
    with closing(RemoteSource()) as source:
        terms = source.terms
    notes = overruled_settings(document, terms.game) if terms.phase == "train" else []
    changes: dict[Keys, object] = {
        ("config", "env_config", key): value for key, value in terms.game.model_dump().items()
    }
    changes |= {("config", "evaluation_interval"): None, ("config", "seed"): terms.seed}
    changes["wandb",] = None  # There is no network.
    if terms.steps:  # An experiment may stop sooner.
        own = document.section("stop").read_as(Stop).timesteps_total
        changes["stop", "timesteps_total"] = min(own or terms.steps, terms.steps)
    for keys, value in changes.items():
        document = document.replacing(keys, value, _PLACE)
    return document, notes
