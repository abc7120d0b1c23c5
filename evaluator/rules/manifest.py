"""Read `aicrowd.json`, the submission's manifest."""

from pathlib import Path

from pydantic import ConfigDict

from evaluator.documents.parser import read_json
from evaluator.documents.settings import Settings

MANIFEST = "aicrowd.json"


class Manifest(Settings):
    # Keys that only AIcrowd uses (`challenge_id`, `authors` and so on) are ignored.
    model_config = ConfigDict(extra="ignore")

    experiment: str = "experiments/impala-baseline.yaml"
    debug: bool = False
    """If true, the default preset is `smoke` instead of `full`."""
    gpu: bool = True
    """If false, the default instance is the CPU-only m5.xlarge."""
    resumable: bool = False
    """If true, an interrupted training is run again with its files and the rest of its budget."""


def read_manifest(submission: Path) -> Manifest:
    """Read the manifest. An agent not built on the kit may omit it, and gets the defaults."""
    path = submission / MANIFEST
    return read_json(path).read_as(Manifest) if path.exists() else Manifest()
