"""The leaderboard: a static page, and the same as JSON."""

import functools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from evaluator.documents.storage import Format, atomic_file
from evaluator.grader.folder import GraderFolder
from evaluator.grader.queue import Queue, State, Submission
from evaluator.grader.quota import format_time
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.judging.summary import ONE_SEED_LEAVES_OUT
from evaluator.rules.published import comparable, published_return
from evaluator.rules.ranges import score_range
from evaluator.rules.rules import Rules, load_rules

LEADERBOARD = Format("procgen-kit leaderboard", 1)


def write(folder: GraderFolder, records: Queue, settings: GraderSettings, number: int) -> None:
    """Each round has a page of its own, and the current one is at the top too."""
    contests = records.contests()
    board = _board(records, contests.get(number, settings.contest), number)
    board = {"title": settings.title, "rounds": sorted({*contests, number}), **board}
    places = {folder.public / f"round-{number}": "../"}
    if number == settings.round:
        places[folder.public] = ""
    for place, top in places.items():
        place.mkdir(parents=True, exist_ok=True)
        texts = {
            "leaderboard.json": json.dumps(LEADERBOARD.stamp(board), indent=1),
            "index.html": _template().render(board, top=top, clock=format_time),
        }
        for name, text in texts.items():
            with atomic_file(place / name) as file:
                file.write(text.encode() + b"\n")


def _board(records: Queue, contest: Contest, number: int) -> dict[str, Any]:
    names = {team.id: team.name for team in records.teams()}
    # One that is being retried keeps its place meanwhile.
    ranked = records.submissions(round=number, debug=False)
    scored = [each for each in ranked if each.tracks and each.state is not State.DISQUALIFIED]
    private = {name: game.weight for name, game in contest.private_games.items()}
    tracks = {
        track: {
            "scaled_down": contest.rules_of(track).departures(),
            "rows": list(_ranked(scored, track, names)),
            "published": _published(contest.rules_of(track)),
        }
        for track in contest.tracks
    }
    return {
        "round": number,
        "updated": time.time(),
        "weights": dict.fromkeys(contest.rules.games, 1.0) | private,
        "private_games": list(private),
        "tracks": tracks,
        "notes": [ONE_SEED_LEAVES_OUT] * (contest.rules.seeds == 1),
    }


def _ranked(
    scored: list[Submission], track: str, names: dict[int, str]
) -> Iterator[dict[str, Any]]:
    """Each team's best. Equal scores share a rank, the earlier first."""
    best: dict[int, Submission] = {}
    for each in sorted(scored, key=lambda each: -each.tracks[track]["value"]):
        best.setdefault(each.team, each)
    scores = [each.tracks[track]["value"] for each in best.values()]
    for team, each in best.items():
        result = each.tracks[track]
        yield {
            "rank": scores.index(result["value"]) + 1,
            "team": names[team],
            "tag": each.tag,
            "commit": each.commit_sha,
            "pushed": each.pushed,
            "entries": sum(other.team == team for other in scored),
            **{key: result[key] for key in ("value", "low", "high", "games")},
            "failed": {failure["game"]: failure["verdict"] for failure in result["failures"]},
        }


def _published(rules: Rules) -> dict[str, Any] | None:
    """At these rules' steps if its curves cover them, and otherwise at the competition's."""
    if not comparable(rules):
        return None
    covered = published_return(rules.games[0], rules.track, rules.steps) is not None
    steps = rules.steps if covered else load_rules("full").steps
    returns = {game: published_return(game, rules.track, steps) for game in rules.games}
    games = {g: score_range(g).score(mean) for g, mean in returns.items() if mean is not None}
    return {"steps": steps, "value": statistics.fmean(games.values()), "games": games}


@functools.cache
def _template() -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template("leaderboard.html")
