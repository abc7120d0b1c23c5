"""Train and roll out agents on Procgen. docs/reference.md lists the public names."""

import importlib
from typing import Any

# Imported on first use, so that `import procgen_kit` needs nothing but the standard library.
_MODULES = {
    "load": "procgen_kit.agents.load",
    "train": "procgen_kit.agents.train",
    "Agent": "procgen_kit.agents.agent",
    "Failure": "evaluator.documents.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'procgen_kit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
