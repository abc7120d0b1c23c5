"""Errors that are shown to the user as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """An operation failed. The message says what failed and how to fix it."""

    exit_status = 1


class InputError(Failure):
    """A file, flag or environment variable is invalid. The message names it and gives the fix."""

    exit_status = 2


def suggestion(name: object, valid: Iterable[str]) -> str:
    """Return "Did you mean ...?" for the closest valid name, or list them all if none is close."""
    by_lower_case = {option.lower(): option for option in valid}
    if nearest := difflib.get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if by_lower_case:
        return f"Choose from: {', '.join(sorted(by_lower_case.values()))}."
    return "There are none to choose from."
