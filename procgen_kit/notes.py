"""Notes: remarks to the user on something that changes no result. What would is refused instead."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NOTES_VERSION = 1
_MAX_BYTES_READ = 2**16
_record: Path | None = None


def format_note(text: str) -> str:
    return f"Note: {text}"


def note(text: str, say: Callable[[str], object] = print) -> None:
    """Show a note. During training, also add it to the run's record of notes."""
    say(format_note(text))
    if _record:
        with _record.open("a") as file:
            file.write(json.dumps({"version": NOTES_VERSION, "note": text}) + "\n")


@functools.cache
def note_once(text: str) -> None:
    """Show a note, unless this process has shown it already."""
    note(text)


def record_notes_in(path: Path | None) -> None:
    global _record
    _record = path


@contextmanager
def recording_notes(path: Path) -> Iterator[None]:
    before = _record
    record_notes_in(path)
    try:
        yield
    finally:
        record_notes_in(before)


def read_notes(path: Path) -> list[str]:
    """Return the first recorded notes. A submission may have written the file, so trust nothing."""
    with path.open("rb") as file:
        lines = file.read(_MAX_BYTES_READ).splitlines()
    notes = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"note": str(text)} if " ".join(text.split()).isprintable():
                    notes.append(" ".join(text.split()))
    return notes
