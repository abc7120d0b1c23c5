"""Errors that are shown to a person as a message, with no traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """Something could not be done. The message says what, and what to do about it."""

    exit_status = 1


class InputError(Failure):
    """A file, flag or variable is wrong. The message names it, and the fix."""

    exit_status = 2


def suggestion(name: object, valid: Iterable[str]) -> str:
    """A sentence offering the valid name nearest to `name`, or all of them if none is near."""
    by_lower_case = {option.lower(): option for option in valid}
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if by_lower_case:
        return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."
    return "There are none to choose from."
