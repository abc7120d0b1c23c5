"""A submission's state changes only as the grader's table allows, and each change is published."""

import pytest

from evaluator.documents.errors import Failure
from evaluator.grader.database import State, Submission


def add_submission(grader, state, **fields):
    with grader.folder.transaction() as records:
        submission = Submission(1, 1, "submission-a", "", "", 0, state=state, **fields)
        records.save(submission)
    return submission


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (State.ARRIVING, State.RUNNING),
        (State.RUNNING, State.RUNNING),
        (State.CANCELLED, State.SCORED),
        (State.DISQUALIFIED, State.QUEUED),
        (State.FAILED, State.SCORED),
    ],
)
def test_a_forbidden_transition_is_neither_saved_nor_published(grader, team, before, after):
    submission, published = add_submission(grader, before), []
    with (
        grader.folder.transaction(lambda _, team: published.append(team)) as records,
        pytest.raises(Failure, match=f"submission-a cannot go from '{before}' to '{after}'"),
    ):
        records.set_state(submission, after, "Why")
    assert (submission.state, submission.message) == (before, "")
    assert grader.submissions() == [submission] and published == []


def test_an_allowed_transition_is_saved_and_then_published(grader, team):
    submission, published = add_submission(grader, State.FAULT), []

    def publish(records, team):
        published.extend((team.name, each.state, each.message) for each in records.submissions())

    with grader.folder.transaction(publish) as records:
        records.set_state(submission, State.QUEUED, "Again")
    assert published == [("Ants", State.QUEUED, "Again")] and grader.submissions() == [submission]
