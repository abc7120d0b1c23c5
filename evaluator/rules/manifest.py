"""Read `aicrowd.json`, the submission's manifest."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from evaluator.documents.document import Document
from evaluator.documents.errors import InputError
from evaluator.documents.parser import read_json
from evaluator.documents.settings import Settings, fold_case, one_of
from evaluator.documents.text import is_printable
from evaluator.rules.rules import TRACKS

MANIFEST = "aicrowd.json"
_PER_TRACK_FORM = f'"experiment": {json.dumps(dict.fromkeys(TRACKS, "FILE"))}'


class Manifest(Settings):
    # Keys that only AIcrowd uses (`challenge_id`, `authors` and so on) are ignored.
    model_config = ConfigDict(extra="ignore")

    experiments: dict[str, str] = Field(
        default=dict.fromkeys(TRACKS, "experiments/impala-baseline.yaml"), alias="experiment"
    )
    """Each track's experiment. The file gives either one path for all tracks, or one for each."""
    debug: bool = False
    """If true, the default preset is `smoke` instead of `full`."""
    gpu: bool = True
    """If false, the default instance is the CPU-only m5.xlarge."""
    resumable: bool = False
    """If true, an interrupted training is run again with its files and the rest of its budget."""

    @field_validator("experiments", mode="before")
    @classmethod
    def _one_path_for_each_track(cls, given: Any) -> dict[str, str]:
        named = given if isinstance(given, dict) else dict.fromkeys(TRACKS, given)
        paths = {one_of("track", name, TRACKS): path for name, path in named.items()}
        if not len(named) == len(paths) == len(TRACKS):
            raise ValueError(
                f"experiment should name one file for each of {' and '.join(TRACKS)}. "
                "To use the same file on both tracks, give only its path."
            )
        for track, path in paths.items():  # Each becomes an environment variable.
            if not isinstance(path, str) or len(path) > 1000 or not is_printable(path):
                advice = "should be a file's path, such as experiments/mine.yaml."
                if isinstance(given, dict):
                    raise ValueError(f"the experiment for {track} {advice}")
                raise ValueError(f"experiment {advice} To name two files, write {_PER_TRACK_FORM}.")
        return {track: paths[track] for track in TRACKS}

    def tracks_by_experiment(self) -> dict[str, list[str]]:
        """Return each distinct experiment, with the tracks that use it."""
        return {
            path: [track for track in TRACKS if self.experiments[track] == path]
            for path in self.experiments.values()
        }


def read_manifest(submission: Path) -> Manifest:
    """Read the manifest. An agent not built on the kit may omit it, and gets the defaults."""
    path = submission / MANIFEST
    return manifest_in(read_json(path)) if path.exists() else Manifest()


def manifest_in(document: Document) -> Manifest:
    """Validate a manifest. Unknown keys are ignored, so refuse those that look like mistakes."""
    manifest = document.read_as(Manifest)
    known = Manifest.key_names()
    for key in document.data or ():
        matches = get_close_matches(fold_case(key), [*known, *TRACKS], cutoff=0.8)
        if matches and fold_case(key) not in known:
            meant = matches[0]
            advice = f"Write {_PER_TRACK_FORM}." if meant in TRACKS else f"Did you mean {meant!r}?"
            raise InputError(f"{document.where(key)}: no key {key!r}. {advice}")
    return manifest
