"""Let a plugin declare its options, so that they are validated and typos are rejected."""

from collections.abc import Callable
from typing import TypeVar

from evaluator.documents.settings import Settings

P = TypeVar("P")


class Options(Settings):
    """Base class for a plugin's options. Add annotated fields, as in any pydantic model."""


def takes(options: type[Options]) -> Callable[[P], P]:
    """Decorator that declares a model's `custom_model_config` or an env's extra `env_config` keys.

    An undecorated plugin receives its options unvalidated. Subclasses must be decorated again.
    """

    def declare(plugin: P) -> P:
        plugin._declared_options = options  # type: ignore[attr-defined]
        return plugin

    return declare


def declared_options(plugin: object) -> type[Options] | None:
    declared: type[Options] | None = getattr(plugin, "__dict__", {}).get("_declared_options")
    return declared
