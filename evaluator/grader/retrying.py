"""Put a failed submission back in the queue, at no cost to its team."""

from evaluator.documents.errors import InputError, suggestion
from evaluator.grader import status
from evaluator.grader.folder import GraderFolder, team_named
from evaluator.grader.queue import Queue, State, Submission
from evaluator.grader.repository import PREFIX
from evaluator.judging.folder import EvaluationFolder, remove


def retry(folder: GraderFolder, team_name: str | None, tag: str | None) -> list[str]:
    """Requeue a team's tag; or with no tag, all that the grader itself failed. Says which."""
    settings = folder.settings()
    with folder.transaction() as records:
        teams = {team.id: team for team in records.teams()}
        of_team = {"team": team_named(records, team_name).id} if team_name else {}
        if tag:
            chosen = [_failed(records, of_team["team"], PREFIX + tag.removeprefix(PREFIX))]
        else:
            chosen = records.submissions(state=State.FAULT, **of_team)
        for submission in chosen:
            _forget_failed_games(folder, submission)
            submission.state, submission.message = State.QUEUED, "The organiser requeued it."
            submission.faults, submission.not_before = 0, 0.0
            records.save(submission)
            team = teams[submission.team]
            status.publish(folder.repository(team), records, team, settings)
    return [f"{teams[each.team].name}, {each.tag}" for each in chosen]


def _failed(records: Queue, team: int, tag: str) -> Submission:
    by_tag = {each.tag: each for each in records.submissions(team=team)}
    if not (found := by_tag.get(tag)):
        raise InputError(f"that team has no tag {tag!r}. {suggestion(tag, by_tag)}")
    partly = found.state is State.SCORED and found.failed_games
    if not (partly or found.state in (State.FAILED, State.FAULT)):
        raise InputError(f"{tag} is {found.state}, with no failure to retry.")
    return found


def _forget_failed_games(folder: GraderFolder, submission: Submission) -> None:
    """A game that passed keeps its score, so that a retry is no second throw of the dice."""
    for track, result in submission.tracks.items():
        evaluation = EvaluationFolder(folder.evaluation(submission.id, track))
        for failure in result["failures"]:
            remove(evaluation.game(failure["game"], failure["seed"]))
