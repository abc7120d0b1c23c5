"""Say in one line where in a user's code an error arose."""

import os
import traceback
from pathlib import Path

from evaluator.documents.errors import Failure
from procgen_kit.plugins.scan import FOLDERS


def blame(error: BaseException, submission: Path) -> str:
    """`file:line: Error: message`, at the innermost line that lies in a plugin, if any does."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        message = error.msg
    if not isinstance(error, Failure):
        message = f"{type(error).__name__}: {message}"
    for file, line in reversed(places):
        if any(Path(file).is_relative_to(submission / folder) for folder in FOLDERS):
            return f"{os.path.relpath(file, submission)}:{line}: {message}"
    return message
