"""Tell whether the plugin modules that this process has imported are a submission's latest."""

import sys
from pathlib import Path

import psutil

from procgen_kit.plugins.scan import PLUGIN_FOLDERS

_imported_at: dict[Path, float] = {}
"""Each module's file, and the time at which it had last been changed when it was imported."""
_submissions: set[Path] = set()


def record_imports(submission: Path) -> None:
    _submissions.add(submission)
    for file in _modules_of({submission}).values():
        _imported_at.setdefault(file, _changed_at(file))


def stale_modules(submission: Path) -> list[str]:
    """Return all the imported plugin modules if one has been edited, or is another submission's.

    All of them must be imported again, since each may hold the others' classes.
    """
    started = psutil.Process().create_time()

    def is_current(file: Path) -> bool:
        if not file.is_relative_to(submission) or not file.exists():
            return False
        # A file that the user's own code imported is known to be current only if it is old.
        return _changed_at(file) == _imported_at.get(file, min(_changed_at(file), started))

    modules = _modules_of({submission, *_submissions})
    if all(map(is_current, modules.values())):
        return []
    _imported_at.clear()
    return [*modules, *(name for name in PLUGIN_FOLDERS if name in sys.modules.keys() - modules)]


def _modules_of(submissions: set[Path]) -> dict[str, Path]:
    """Return the imported modules that are plugins, or that the submissions have beside them."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        package = name.partition(".")[0]
        if not isinstance(file, str) or package in (
            "procgen_kit",
            "evaluator",
            "tests",
            "__main__",
        ):
            continue
        tops = (f"{folder / package}{end}" for folder in submissions for end in ("/", ".py"))
        if package in PLUGIN_FOLDERS or file.startswith(tuple(tops)):
            found[name] = Path(file).resolve()
    return found


def _changed_at(file: Path) -> float:
    return file.stat().st_ctime if file.exists() else 0
