"""`aicrowd.json`: what a submission says about itself."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from evaluator.documents.reading import read_json
from evaluator.documents.settings import Settings

MANIFEST = "aicrowd.json"


class Manifest(Settings):
    # AIcrowd's own keys (`challenge_id`, `grader_id`, `docker_build`) pass unread.
    model_config = ConfigDict(extra="ignore")

    experiment: str = "experiments/impala-baseline.yaml"
    authors: Any = ()
    description: str = ""


def read_manifest(submission: Path) -> Manifest:
    return read_json(submission / MANIFEST).read_as(Manifest)
