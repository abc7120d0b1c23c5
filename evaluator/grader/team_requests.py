"""What a team can ask for by pushing a tag: to cancel a submission, or choose it for the final."""

from evaluator.documents.errors import InputError, suggestion
from evaluator.grader.database import Database, State, Submission, Team
from evaluator.grader.repository import TAG_PREFIX, submission_tag
from evaluator.grader.settings import GraderSettings

# With a slash, git would refuse these tags to a team that has an ordinary tag named "final".
CANCEL_PREFIX, FINAL_PREFIX = "cancel-", "final-"
REQUEST_PREFIXES = (CANCEL_PREFIX + TAG_PREFIX, FINAL_PREFIX + TAG_PREFIX)
_CAN_BE_CHOSEN = (State.QUEUED, State.RUNNING, State.SCORED)


def apply_request(
    records: Database, team: Team, tag: str, deleted: bool, settings: GraderSettings
) -> str | None:
    """Obey the creation or deletion of a request's tag, and return what to tell the team."""
    name = tag.partition("-")[2]
    if tag.startswith(CANCEL_PREFIX):
        return None if deleted else _cancel_for_team(records, find_submission(records, team, name))
    if deleted and not records.submissions(team=team.id, tag=name, chosen=True):
        return None
    submission = find_submission(records, team, name)
    _choose(records, submission, not deleted, settings.final.entries)
    return f"{name} is {'no longer ' if deleted else ''}chosen for the final."


def find_submission(records: Database, team: Team, name: str) -> Submission:
    tag = submission_tag(name)
    by_tag = {entry.tag: entry for entry in records.submissions(team=team.id)}
    if tag not in by_tag:
        raise InputError(f"{team.name} has no accepted tag {tag!r}. {suggestion(tag, by_tag)}")
    return by_tag[tag]


def cancel(records: Database, submission: Submission, message: str, refund: bool) -> None:
    """Mark a submission as cancelled. If it is running, the worker notices and stops it.

    One that ended in a grader error can be cancelled too, since it holds up a final.
    """
    if submission.state not in (State.QUEUED, State.RUNNING, State.FAULT):
        raise InputError(
            f"{submission.tag} is {submission.state}. Only a queued or running submission can be "
            "cancelled."
        )
    records.end_without_score(submission, State.CANCELLED, message, refund)


def _cancel_for_team(records: Database, submission: Submission) -> str:
    # Its page shows scores as they come, so a refund after the start would be a free submission.
    cancel(records, submission, "Cancelled by the team.", refund=not submission.started)
    quota = " It had begun, so it still uses quota." if submission.charged else ""
    return f"{submission.tag}: {submission.message}{quota}"


def _choose(records: Database, submission: Submission, chosen: bool, most: int) -> None:
    if submission.round in records.finals():
        raise InputError(f"round {submission.round}'s final has begun, so its entries are fixed.")
    if chosen and (submission.debug or submission.state not in _CAN_BE_CHOSEN):
        why = "a debug run" if submission.debug else submission.state
        raise InputError(f"{submission.tag} is {why}, so it cannot enter the final.")
    others = records.submissions(team=submission.team, round=submission.round, chosen=True)
    if chosen and len(others := [each for each in others if each.id != submission.id]) >= most:
        raise InputError(
            f"{submission.tag}: a team has at most {most} in the final, so this cannot be chosen "
            f"together with {', '.join(each.tag for each in others)}."
        )
    submission.chosen = chosen
    records.save(submission)
