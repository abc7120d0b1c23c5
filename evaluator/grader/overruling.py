"""An organiser's say over a result: judge it again at no cost to its team, or strike it out."""

from collections.abc import Iterator

from evaluator.documents.errors import InputError, suggestion
from evaluator.grader import leaderboard, status
from evaluator.grader.folder import GraderFolder, team_named
from evaluator.grader.queue import Queue, State, Submission, failed_games
from evaluator.grader.repository import TAG_PREFIX
from evaluator.judging.folder import EvaluationFolder, remove_folder


def retry(folder: GraderFolder, team: str | None, tag: str | None, set_ups: bool) -> list[str]:
    """Requeue a team's tag; or with no tag, all that the grader itself failed. Says which.

    With `set_ups`, those whose set-up failed are among them, as after an outage of the network.
    """
    lines = []
    with folder.transaction() as records:
        if team and tag:
            chosen = [_failed(_tagged(records, team, tag))]
        else:
            chosen = list(_unjudged(records, team, set_ups))
        for each in chosen:
            deleted = not all(folder.evaluation(each.id, track).exists() for track in each.tracks)
            _forget_failed_games(folder, each)
            each.faults, each.not_before = 0, 0.0
            name = _announce(folder, records, each, State.QUEUED, "The organiser requeued it.")
            lines.append(name + " (its folder is gone, so every game is judged anew)" * deleted)
    return lines


def disqualify(folder: GraderFolder, team: str, tag: str, reason: str, undo: bool) -> str:
    with folder.transaction() as records:
        found = _tagged(records, team, tag)
        before, after = (State.SCORED, State.DISQUALIFIED)[:: -1 if undo else 1]
        if found.state is not before:
            raise InputError(f"{found.tag} is {found.state}. Name one that is {before}.")
        return _announce(folder, records, found, after, reason)


def _announce(
    folder: GraderFolder, records: Queue, submission: Submission, state: State, message: str
) -> str:
    settings = folder.settings()
    (team,) = [team for team in records.teams() if team.id == submission.team]
    submission.state, submission.message = state, message
    records.save(submission)
    status.publish(folder.repository(team), records, team, settings)
    leaderboard.write(folder, records, settings, submission.round)
    return f"{team.name}, {submission.tag}"


def _tagged(records: Queue, team: str, tag: str) -> Submission:
    tag = TAG_PREFIX + tag.removeprefix(TAG_PREFIX)
    by_tag = {each.tag: each for each in records.submissions(team=team_named(records, team).id)}
    if tag not in by_tag:
        raise InputError(f"that team has no tag {tag!r}. {suggestion(tag, by_tag)}")
    return by_tag[tag]


def _failed(found: Submission) -> Submission:
    partly = found.state is State.SCORED and failed_games(found.tracks)
    if not (partly or found.state in (State.FAILED, State.FAULT)):
        raise InputError(f"{found.tag} is {found.state}, with no failure to retry.")
    return found


def _unjudged(records: Queue, team: str | None, set_ups: bool) -> Iterator[Submission]:
    """Leaves out a commit that its team has submitted again, which would get two tries."""
    of_team = {"team": team_named(records, team).id} if team else {}
    latest = {(s.team, s.round, s.commit_sha): s for s in records.submissions(**of_team)}
    for each in latest.values():
        if each.state is State.FAULT or (set_ups and each.state is State.FAILED):
            yield each


def _forget_failed_games(folder: GraderFolder, submission: Submission) -> None:
    """A game that passed keeps its score, so that a retry is no second throw of the dice."""
    for track, result in submission.tracks.items():
        evaluation = EvaluationFolder(folder.evaluation(submission.id, track))
        for failure in result["failures"]:
            remove_folder(evaluation.game(failure["game"], failure["seed"]))
