"""An organiser's overrides: retry a submission at no cost in quota, or disqualify it."""

from evaluator.documents.errors import InputError, suggestion
from evaluator.grader import leaderboard, status
from evaluator.grader.folder import GraderFolder, team_named
from evaluator.grader.queue import Queue, State, Submission, failed_games
from evaluator.grader.repository import TAG_PREFIX
from evaluator.judging.folder import EvaluationFolder, remove_folder


def retry(folder: GraderFolder, team: str | None, tag: str | None, setups: bool) -> list[str]:
    """Requeue a tag or, with no tag, every submission that hit a grader error. Return their names.

    `setups` also requeues submissions whose `run.sh --setup` failed, as in a network outage.
    """
    lines = []
    with folder.transaction() as records:
        if team and tag:
            chosen = [_require_failure(_find_by_tag(records, team, tag))]
        else:
            chosen = _retry_candidates(records, team, setups)
        for submission in chosen:
            evaluations = [folder.evaluation(submission.id, track) for track in submission.tracks]
            deleted = not all(path.exists() for path in evaluations)
            _delete_failed_games(folder, submission)
            submission.faults, submission.not_before = 0, 0.0
            message = "Requeued by the organiser."
            line = _set_state(folder, records, submission, State.QUEUED, message)
            if deleted:
                line += " (its evaluation folder was deleted, so every game is judged again)"
            lines.append(line)
    return lines


def disqualify(folder: GraderFolder, team: str, tag: str, reason: str, undo: bool) -> str:
    with folder.transaction() as records:
        submission = _find_by_tag(records, team, tag)
        required = State.DISQUALIFIED if undo else State.SCORED
        if submission.state is not required:
            raise InputError(f"{submission.tag} is {submission.state}, not {required}.")
        state = State.SCORED if undo else State.DISQUALIFIED
        return _set_state(folder, records, submission, state, reason)


def _set_state(
    folder: GraderFolder, records: Queue, submission: Submission, state: State, message: str
) -> str:
    settings = folder.settings()
    team = records.team_of(submission)
    submission.state, submission.message = state, message
    records.save(submission)
    status.publish(folder.repository(team), records, team, settings)
    leaderboard.write(folder, records, settings, submission.round)
    return f"{team.name}, {submission.tag}"


def _find_by_tag(records: Queue, team: str, tag: str) -> Submission:
    tag = TAG_PREFIX + tag.removeprefix(TAG_PREFIX)
    by_tag = {s.tag: s for s in records.submissions(team=team_named(records, team).id)}
    if tag not in by_tag:
        raise InputError(f"that team has no tag {tag!r}. {suggestion(tag, by_tag)}")
    return by_tag[tag]


def _require_failure(submission: Submission) -> Submission:
    partly_failed = submission.state is State.SCORED and failed_games(submission.tracks)
    if not (partly_failed or submission.state in (State.FAILED, State.FAULT)):
        raise InputError(f"{submission.tag} is {submission.state}, with no failure to retry.")
    return submission


def _retry_candidates(records: Queue, team: str | None, setups: bool) -> list[Submission]:
    """Return the submissions to requeue, except resubmitted commits, which would get two tries."""
    team_filter = {"team": team_named(records, team).id} if team else {}
    latest = {(s.team, s.round, s.commit_sha): s for s in records.submissions(**team_filter)}
    states = (State.FAULT, State.FAILED) if setups else (State.FAULT,)
    return [submission for submission in latest.values() if submission.state in states]


def _delete_failed_games(folder: GraderFolder, submission: Submission) -> None:
    """Delete only the failed runs, so that a retry is not a second chance at a lucky score."""
    for track, result in submission.tracks.items():
        evaluation = EvaluationFolder(folder.evaluation(submission.id, track))
        for failure in result["failures"]:
            remove_folder(evaluation.game(failure["game"], failure["seed"]))
