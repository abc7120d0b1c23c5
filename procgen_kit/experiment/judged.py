"""Override an experiment's settings with the judge's rules, which fix the game and its levels."""

import json
from contextlib import closing, suppress
from typing import Any

from evaluator.documents.document import Document, Keys
from evaluator.documents.errors import InputError
from evaluator.documents.settings import fold_case
from evaluator.games.library import under_judge
from evaluator.games.settings import GameSettings
from evaluator.proxy.remote import RemoteSource
from evaluator.rules.rules import Rules
from procgen_kit.experiment.experiment import Stop
from procgen_kit.experiment.settings import TEST_INTERVALS, parse_games

_ORIGIN = "the judge's rules"
IGNORED_BY_JUDGE: list[Keys] = [
    ("wandb",),
    *(("config", key) for key in ("seed", *TEST_INTERVALS)),
    *(("config", "env_config", key) for key in GameSettings.model_fields),
]
IGNORED_WITHOUT_TIME_LIMITS: list[Keys] = [
    ("stop", "time_total_s"),
    ("stop", "episode_reward_mean"),
]


def overridden_settings(document: Document, game: GameSettings) -> list[str]:
    """Return a warning for each setting that the judge overrides. Refuse a level sampler."""
    if (sampler := document.section("config", "level_sampler")).data:
        raise InputError(
            f"{sampler.origin}: the judge chooses the levels and hides them, so an experiment "
            "with a level_sampler cannot be judged. Remove that key."
        )
    lines = []
    for key, value in game:
        given = document.section("config", "env_config", key)
        differs = given.data is not None and str(given.data).lower() != str(value).lower()
        if differs and key != "env_name":
            lines.append(f"{given.origin}: under the judge, {key} is {value}, not {given.data}.")
    games = document.section("config", "env_config", "env_name")
    with suppress(ValueError, TypeError):  # The judge replaces an invalid name too.
        if len(parse_games(games.data)) > 1:
            lines.append(f"{games.origin}: under the judge, each agent trains on one game.")
    for key in TEST_INTERVALS:
        if (interval := document.section("config", key)).data:
            lines.append(f"{interval.origin}: under the judge, there is no test on unseen levels.")
    return lines


def apply_judge_rules(document: Document) -> tuple[Document, list[str]]:
    """Under the judge, apply its settings to `document`. Also return `overridden_settings`."""
    if not under_judge():
        return document, []
    with closing(RemoteSource()) as source:
        terms = source.terms
    notes = overridden_settings(document, terms.game) if terms.phase == "train" else []
    if terms.phase == "train" and document.section("checkpoint_freq").data == 0:
        notes.append(
            f"{document.where('checkpoint_freq')}: checkpoint_freq is 0, so an interrupted "
            "training would continue from an untrained model. Set it to 1 or more, or set "
            "`resumable` to false in aicrowd.json."
        )
    changes: dict[Keys, object] = {
        ("config", "env_config", key): value for key, value in terms.game.model_dump().items()
    }
    changes |= {("config", key): None for key in TEST_INTERVALS}
    changes["config", "seed"] = terms.seed
    changes["wandb",] = None  # There is no network access under the judge.
    if terms.steps:  # The experiment may set a lower step limit than the judge's.
        given = document.section("stop").read_as(Stop).timesteps_total
        changes["stop", "timesteps_total"] = min(given or terms.steps, terms.steps)
    for keys, value in changes.items():
        document = document.replacing(keys, value, _ORIGIN)
    return document, notes


def without_time_limits(document: Document, rules: Rules) -> Document:
    """Return an experiment that only steps can stop, and whose schedules follow the steps.

    A schedule in seconds is stretched so that the time limit becomes the step limit.
    """
    stop = document.section("stop").read_as(Stop)
    steps = min(stop.timesteps_total or rules.steps, rules.steps)
    document = document.replacing(["stop", "timesteps_total"], steps)
    config = document.section("config")
    if fold_case(config.section("schedule_by").data) == "seconds":
        seconds = min(stop.time_total_s or rules.train_time, rules.train_time)
        document = document.replacing(["config", "schedule_by"], "steps")
        for key, points in config.data.items():
            with suppress(TypeError, ValueError):  # Checking the experiment reports a bad schedule.
                if fold_case(key).endswith("_schedule"):
                    points = [[time * steps / seconds, value] for time, value in points]
                    document = document.replacing(["config", key], points)
    for keys in IGNORED_WITHOUT_TIME_LIMITS:
        document = document.without(*keys)
    return document


def judged_settings(document: Document) -> Any:
    """Return the experiment's data, less the keys that the judge replaces or ignores."""
    for keys in IGNORED_BY_JUDGE:
        document = document.without(*keys)
    for keys in (("config", "env_config"), ("stop",)):
        if not document.section(*keys).data:
            document = document.without(*keys)
    return json.loads(json.dumps(document.data))  # Keys become text, so that they can be sorted.
