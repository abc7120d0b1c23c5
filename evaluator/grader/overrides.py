"""An organiser's overrides: retry a submission at no cost in quota, cancel it, or disqualify it."""

from collections.abc import Iterator
from contextlib import contextmanager

from evaluator.documents.errors import InputError
from evaluator.grader import status, team_requests
from evaluator.grader.database import Database, State, Submission, Team, failed_games
from evaluator.grader.folder import GraderFolder, team_named
from evaluator.grader.site import write_changed_pages
from evaluator.judging.folder import EvaluationFolder


def retry(folder: GraderFolder, team: str | None, tag: str | None, setups: bool) -> list[str]:
    """Requeue a tag or, with no tag, every submission that hit a grader error. Return their names.

    `setups` also requeues submissions whose `run.sh --setup` failed, as in a network outage.
    """
    lines = []
    with _override(folder) as records:
        if team and tag:
            chosen = [_require_failure(_latest_record(records, team, tag))]
        else:
            states = (State.FAULT, State.FAILED) if setups else (State.FAULT,)
            team_filter = {"team": team_named(records, team).id} if team else {}
            # A commit that was resubmitted is left out, since it would get two tries.
            chosen = [s for s in records.latest_per_commit(**team_filter) if s.state in states]
        for submission in chosen:
            evaluations = [folder.evaluation(submission.id, track) for track in submission.tracks]
            deleted = not all(path.exists() for path in evaluations)
            _set_aside_failed_runs(folder, submission)
            submission.faults, submission.not_before = 0, 0.0
            records.set_state(submission, State.QUEUED, "Requeued by the organiser.")
            line = submission.label(records.team_of(submission))
            if deleted:
                line += " (its evaluation folder was deleted, so every game is judged again)"
            lines.append(line)
    return lines


def cancel(folder: GraderFolder, team: str, tag: str, reason: str, keep_charged: bool) -> str:
    with _override(folder) as records:
        submission = _latest_record(records, team, tag)
        message = f"Cancelled by the organiser{f': {reason}' if reason else ''}".rstrip(". ") + "."
        team_requests.cancel(records, submission, message, refund=not keep_charged)
        return submission.label(records.team_of(submission))


def disqualify(folder: GraderFolder, team: str, tag: str, reason: str, undo: bool) -> str:
    with _override(folder) as records:
        submission = team_requests.find_submission(records, team_named(records, team), tag)
        required = State.DISQUALIFIED if undo else State.SCORED
        if submission.state is not required:
            raise InputError(f"{submission.tag} is {submission.state}, not {required}.")
        state = State.SCORED if undo else State.DISQUALIFIED
        for entry in records.submissions(final=True, team=submission.team, tag=submission.tag):
            if entry.tracks:  # The worker disqualifies an entry that is still to be scored.
                records.set_state(entry, state, reason)
        records.set_state(submission, state, reason)
        return submission.label(records.team_of(submission))


@contextmanager
def _override(folder: GraderFolder) -> Iterator[Database]:
    """Open a transaction whose changes reach the teams' status and the pages."""
    settings = folder.settings()

    def publish(records: Database, team: Team) -> None:
        status.publish(folder.repository(team), records, team, settings)

    with folder.transaction(publish) as records:
        yield records
    write_changed_pages(folder, settings)


def _latest_record(records: Database, team: str, tag: str) -> Submission:
    """Return the tag's entry in a final if it has one, and otherwise its submission."""
    submission = team_requests.find_submission(records, team_named(records, team), tag)
    return records.submissions(team=submission.team, tag=submission.tag, final=None)[-1]


def _require_failure(submission: Submission) -> Submission:
    partly_failed = submission.state is State.SCORED and failed_games(submission.tracks)
    if not (partly_failed or submission.state in (State.FAILED, State.FAULT)):
        raise InputError(f"{submission.tag} is {submission.state}, with no failure to retry.")
    return submission


def _set_aside_failed_runs(folder: GraderFolder, submission: Submission) -> None:
    """Move only the failed runs, so that a retry is not a second chance at a lucky score."""
    for track, result in submission.tracks.items():
        evaluation = EvaluationFolder(folder.evaluation(submission.id, track))
        for failure in result["failures"]:
            run = failure["game"], failure["seed"]
            # After a retry that did not finish, the run has moved already, or has a newer result.
            if (stored := evaluation.result(*run)) and stored.verdict == failure["verdict"]:
                evaluation.set_aside(*run, "superseded")
