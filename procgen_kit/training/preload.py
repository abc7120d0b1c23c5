"""What a fork server imports, so that a sweep's stages start at once. It imports no plugin."""

from contextlib import suppress
from pathlib import Path

from evaluator.documents.errors import Failure
from evaluator.games import library
from procgen_kit.plugins import libraries

with suppress(Failure):  # If TensorFlow or the engine is missing, the stage reports it.
    if libraries.tensorflow_in_use():
        libraries.use_tensorflow(Path.cwd())
    libraries.before_importing_ray()
    with libraries.without_garbage_collection():
        from procgen_kit.training import launch, rollout  # noqa: F401
    library.initialise_engine()
