"""Write the leaderboard as a static HTML page and as JSON."""

import statistics
import time
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from evaluator.documents.storage import Format
from evaluator.grader.database import Database, State, Submission
from evaluator.grader.folder import GraderFolder
from evaluator.grader.settings import Contest, GraderSettings
from evaluator.judging.results import JUDGE_VERSION
from evaluator.pages.templates import write_page
from evaluator.rules.published import comparable, published_label, published_return
from evaluator.rules.ranges import score_range
from evaluator.rules.rules import Rules, load_rules
from evaluator.scoring.statistics import NO_INTERVAL, score_difference

LEADERBOARD = Format("procgen-kit leaderboard", 1)


def write(folder: GraderFolder, records: Database, settings: GraderSettings, round_id: int) -> None:
    """Write a round's board to `public/round-N/`, the current one to `public/`, and any final's."""
    contests, finals = records.contests(), records.finals()
    current = round_id == settings.round
    common = {
        "title": settings.title,
        "rounds": sorted({*contests, round_id}),
        "finals": [number for number, final in sorted(finals.items()) if final.released],
        "final_began": round_id in finals,
        "opens": settings.opens if current else None,
        "closes": settings.closes if current else None,
    }
    data = common | _board(records, contests.get(round_id, settings.contest), round_id, final=False)
    _write_board(folder.public / f"round-{round_id}", data, root_link="../")
    if current:
        _write_board(folder.public, data, root_link="")
    if final := finals.get(round_id):
        data = common | _board(records, final.contest, round_id, final=True)
        _write_board(folder.final_board(final), data, "../../" if final.released else None)


def _write_board(directory: Path, data: dict[str, Any], root_link: str | None) -> None:
    """`root_link` leads to `public/`. It is None for the organiser's preview of a final."""
    values = data | {"root_link": root_link, "judge_version": JUDGE_VERSION}
    write_page(directory / "index.html", "grader/leaderboard.html", **values)
    LEADERBOARD.write(directory / "leaderboard.json", data, durable=False)


def _board(records: Database, contest: Contest, round_id: int, final: bool) -> dict[str, Any]:
    names = {team.id: team.name for team in records.teams()}
    entries = records.submissions(round=round_id, final=final)
    # A submission that is being retried keeps its rank until the retry finishes.
    scored = [s for s in entries if s.tracks and not s.debug and s.state is not State.DISQUALIFIED]
    private = {name: game.weight for name, game in contest.private_games.items()}
    weights = dict.fromkeys(contest.rules.games, 1.0) | private
    tracks = {
        track: {
            "scaled_down": contest.rules_of(track).departures(),
            "rows": list(_ranked_rows(scored, track, names, weights)),
            "published": _published_ppo(contest.rules_of(track)),
        }
        for track in contest.tracks
    }
    return {
        "round": round_id,
        "final": final,
        "seeds": contest.rules.seeds,
        "updated": time.time(),
        "weights": weights,
        "private_games": list(private),
        "tracks": tracks,
        "submissions": [
            {"id": s.id, "team": names[s.team], "tag": s.tag, "pushed": s.pushed, "state": s.state}
            for s in entries
            if s.state is not State.ARRIVING
        ],
        "notes": [NO_INTERVAL] if contest.rules.seeds == 1 else [],
    }


def _ranked_rows(
    scored: list[Submission], track: str, names: dict[int, str], weights: dict[str, float]
) -> Iterator[dict[str, Any]]:
    """Yield each team's best submission. Ties share a rank, and the earlier one is listed first."""
    best: dict[int, Submission] = {}
    for entry in sorted(scored, key=lambda entry: -entry.score(track)):
        best.setdefault(entry.team, entry)
    scores = [entry.score(track) for entry in best.values()]
    ranked = list(best.values())
    for entry, runner_up in zip_longest(ranked, ranked[1:]):
        team, result = entry.team, entry.tracks[track]
        lead = runner_up and score_difference(
            runner_up.tracks[track]["runs"], result["runs"], weights=weights
        )
        yield {
            "rank": scores.index(entry.score(track)) + 1,
            "id": entry.id,
            "team": names[team],
            "tag": entry.tag,
            "commit": entry.commit_sha,
            "pushed": entry.pushed,
            "entries": sum(other.team == team for other in scored),
            **{key: result[key] for key in ("value", "low", "high", "games", "judge_versions")},
            "lead_within_noise": lead and lead.verdict == "undecided",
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
    value, kind = statistics.fmean(games.values()), published_label(rules.track)
    return {"steps": steps, "value": value, "games": games, "kind": kind}
