"""Install an extra at the moment that it is first needed."""

import importlib
import importlib.util
import sys
from pathlib import Path

from evaluator.documents.errors import Failure
from evaluator.games.library import under_judge
from procgen_kit.install.environment import ensure, made_by_kit

_MODULES = {
    "tensorflow": ("tensorflow", "tf_keras"),
    "aws": ("boto3",),
    "bohb": ("hpbandster", "ConfigSpace"),
    "wandb": ("wandb",),
}


def need_extra(name: str, submission: Path) -> None:
    if all(map(importlib.util.find_spec, _MODULES[name])):
        return
    if under_judge() or not made_by_kit(Path(sys.prefix)):
        raise Failure(
            f"this needs the extra {name!r}, which is not installed. Run ./run.sh --setup {name}, "
            f"or in an environment of your own, pip install '.[{name}]'."
        )
    ensure(submission, Path(sys.prefix), {name})
    importlib.invalidate_caches()
