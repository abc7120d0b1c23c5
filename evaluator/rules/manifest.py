"""`aicrowd.json`: what a submission says about itself."""

from pathlib import Path

from pydantic import ConfigDict

from evaluator.documents.parser import read_json
from evaluator.documents.settings import Settings

MANIFEST = "aicrowd.json"


class Manifest(Settings):
    # AIcrowd's own keys (`challenge_id`, `authors` and so on) pass unread.
    model_config = ConfigDict(extra="ignore")

    experiment: str = "experiments/impala-baseline.yaml"
    debug: bool = False
    """Judge by the smoke preset."""
    gpu: bool = True
    """If false, judge on the instance that has none."""


def read_manifest(submission: Path) -> Manifest:
    """An agent that is not built on the kit may do without one."""
    path = submission / MANIFEST
    return read_json(path).read_as(Manifest) if path.exists() else Manifest()
