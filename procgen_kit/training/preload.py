"""What a fork server imports, so that a sweep's stages start at once. It imports no plugin."""

from contextlib import suppress
from pathlib import Path

from evaluator.documents.errors import Failure
from procgen_kit.plugins import libraries

with suppress(Failure):  # If TensorFlow is missing, the stage reports it.
    if libraries.tensorflow_in_use():
        libraries.use_tensorflow(Path.cwd())
    libraries.before_importing_ray()
    with libraries.without_garbage_collection():
        import procgen_kit.training.launch
        import procgen_kit.training.rollout  # noqa: F401
