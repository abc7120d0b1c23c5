"""Write the leaderboard as a static HTML page and as JSON."""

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
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.grader.status import format_time
from evaluator.judging.summary import ONE_SEED_CAVEAT
from evaluator.rules.published import comparable, published_return
from evaluator.rules.ranges import score_range
from evaluator.rules.rules import Rules, load_rules

LEADERBOARD = Format("procgen-kit leaderboard", 1)


def write(folder: GraderFolder, records: Queue, settings: GraderSettings, round_id: int) -> None:
    """Write a round's page to `public/round-N/`, and the current round's to `public/` too."""
    contests = records.contests()
    data = _leaderboard_data(records, contests.get(round_id, settings.contest), round_id)
    data = {"title": settings.title, "rounds": sorted({*contests, round_id}), **data}
    root_links = {folder.public / f"round-{round_id}": "../"}
    if round_id == settings.round:
        root_links[folder.public] = ""
    for directory, root_link in root_links.items():
        directory.mkdir(parents=True, exist_ok=True)
        texts = {
            "leaderboard.json": json.dumps(LEADERBOARD.stamp(data), indent=1),
            "index.html": _template().render(data, root_link=root_link, format_time=format_time),
        }
        for name, text in texts.items():
            with atomic_file(directory / name) as file:
                file.write(text.encode() + b"\n")


def _leaderboard_data(records: Queue, contest: Contest, round_id: int) -> dict[str, Any]:
    names = {team.id: team.name for team in records.teams()}
    # A submission that is being retried keeps its rank until the retry finishes.
    ranked = records.submissions(round=round_id, debug=False)
    scored = [entry for entry in ranked if entry.tracks and entry.state is not State.DISQUALIFIED]
    private = {name: game.weight for name, game in contest.private_games.items()}
    tracks = {
        track: {
            "scaled_down": contest.rules_of(track).departures(),
            "rows": list(_ranked_rows(scored, track, names)),
            "published": _published_ppo(contest.rules_of(track)),
        }
        for track in contest.tracks
    }
    return {
        "round": round_id,
        "updated": time.time(),
        "weights": dict.fromkeys(contest.rules.games, 1.0) | private,
        "private_games": list(private),
        "tracks": tracks,
        "notes": [ONE_SEED_CAVEAT] if contest.rules.seeds == 1 else [],
    }


def _ranked_rows(
    scored: list[Submission], track: str, names: dict[int, str]
) -> Iterator[dict[str, Any]]:
    """Yield each team's best submission. Ties share a rank, and the earlier one is listed first."""
    best: dict[int, Submission] = {}
    for entry in sorted(scored, key=lambda entry: -entry.tracks[track]["value"]):
        best.setdefault(entry.team, entry)
    scores = [entry.tracks[track]["value"] for entry in best.values()]
    for team, entry in best.items():
        result = entry.tracks[track]
        yield {
            "rank": scores.index(result["value"]) + 1,
            "team": names[team],
            "tag": entry.tag,
            "commit": entry.commit_sha,
            "pushed": entry.pushed,
            "entries": sum(other.team == team for other in scored),
            **{key: result[key] for key in ("value", "low", "high", "games")},
            "failed": {failure["game"]: failure["verdict"] for failure in result["failures"]},
        }


def _published_ppo(rules: Rules) -> dict[str, Any] | None:
    """Published PPO's scores at `rules.steps` if its curves cover that, otherwise at 8M steps."""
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
