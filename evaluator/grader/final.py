"""A round's final: the teams' chosen entries, judged again on new levels and with more seeds."""

import secrets
import statistics
import time

from evaluator.documents.errors import InputError
from evaluator.documents.text import format_time
from evaluator.grader import status
from evaluator.grader.database import Database, Final, State, Submission
from evaluator.grader.folder import GraderFolder
from evaluator.grader.settings import GraderSettings
from evaluator.grader.site import write_changed_pages

_UNFINISHED = (State.ARRIVING, State.QUEUED, State.RUNNING)
_DEFAULT_SEED_FACTOR = 3


def start_final(folder: GraderFolder, number: int | None) -> list[str]:
    """Queue the final's entries, and return a line about each."""
    settings = folder.settings()
    number = number or settings.round
    lines = []
    folder.create_closed("finals")
    with folder.transaction() as records:
        _check_round_is_over(folder, records, settings, number)
        contest = records.contests()[number]
        seeds = settings.final.seeds or _DEFAULT_SEED_FACTOR * contest.rules.seeds
        if seeds < contest.rules.seeds:
            raise InputError(
                f"{folder.rules_file}: final.seeds is {seeds}, but round {number} had "
                f"{contest.rules.seeds}. Raise it."
            )
        rules = contest.rules.model_copy(update={"seeds": seeds})
        contest = contest.model_copy(update={"rules": rules})
        records.save_final(Final(number, contest, secrets.token_hex(16), released=False))
        for team in records.teams():
            own = records.submissions(team=team.id, round=number, debug=False, state=State.SCORED)
            for entry in _entries(own, settings.final.entries):
                ids = entry.team, number, entry.tag, entry.tag_sha, entry.commit_sha, entry.pushed
                records.save(Submission(*ids, state=State.QUEUED, charged=False, final=True))
                why = (
                    "chosen"
                    if entry.chosen
                    else "one of its best, since it chose none with a score"
                )
                lines.append(f"{team.name}, {entry.tag} ({why})")
        if not lines:
            raise InputError(f"round {number} has no scored submission, so it can have no final.")
        status.publish_all(folder, records, settings)
    write_changed_pages(folder, settings)
    return lines


def release_final(folder: GraderFolder, number: int | None) -> Final:
    """Publish the final's board, pages and scores."""
    settings = folder.settings()
    with folder.transaction() as records:
        finals = records.finals()
        number = number or max(finals, default=settings.round)
        if number not in finals:
            raise InputError(f"round {number} has no final. Start one with `grader final`.")
        entries = records.submissions(round=number, final=True)
        if waiting := [entry for entry in entries if entry.state in (*_UNFINISHED, State.FAULT)]:
            first = waiting[0]
            raise InputError(
                f"{len(waiting)} of the final's entries have no result, such as {first.tag} of "
                f"{records.team_of(first).name} ({first.state}). Let `grader run` finish, after "
                "`grader retry` if the grader failed, or cancel them."
            )
        finals[number].released = True
        records.save_final(finals[number])
        for entry in entries:
            records.mark_changed(entry.team, entry.id)
        status.publish_all(folder, records, settings)
    write_changed_pages(folder, settings)
    return finals[number]


def _check_round_is_over(
    folder: GraderFolder, records: Database, settings: GraderSettings, number: int
) -> None:
    if number in records.finals():
        raise InputError(f"round {number} has a final already. `grader list` shows its entries.")
    if not (submissions := records.submissions(round=number, debug=False)):
        raise InputError(f"round {number} has no submission. Name another with --round.")
    if number == settings.round and not settings.is_over(time.time()):
        until = f" until {format_time(settings.closes)}" if settings.closes else ""
        raise InputError(
            f"round {number} is still open{until}. To close it now, set `closes` in "
            f"{folder.rules_file} to a time that has passed."
        )
    if waiting := sum(entry.state in _UNFINISHED for entry in submissions):
        raise InputError(
            f"round {number} has {waiting} still to be judged, which a team may have chosen. "
            "Let `grader run` finish, or cancel them."
        )
    latest = records.latest_per_commit(round=number, debug=False)
    if faults := [entry for entry in latest if entry.state is State.FAULT]:
        raise InputError(
            f"round {number} has {len(faults)} that the grader failed to judge, such as "
            f"{faults[0].tag} of {records.team_of(faults[0]).name}. Run `grader retry` and "
            "`grader run`, or cancel them."
        )


def _entries(scored: list[Submission], most: int) -> list[Submission]:
    """Return a team's chosen submissions, or else its best on each track. Best mean first."""
    ranked = sorted(scored, key=lambda entry: -statistics.fmean(map(entry.score, entry.tracks)))
    tracks = ranked[0].tracks if ranked else {}
    best = [max(ranked, key=lambda entry: entry.score(track)) for track in tracks]
    return ([e for e in ranked if e.chosen] or [e for e in ranked if e in best])[:most]
