"""How a plugin declares the keys that it takes, so that a typo in them is refused."""

from collections.abc import Callable
from typing import TypeVar

from evaluator.documents.settings import Settings

P = TypeVar("P")


class Options(Settings):
    """Subclass with annotated fields and defaults, as for any pydantic model."""


def takes(options: type[Options]) -> Callable[[P], P]:
    """Declare a model's `custom_model_config`, or the `env_config` that an env creator adds.

    Without it, a plugin gets its options unchecked and untouched. Subclasses do not inherit it.
    """

    def declare(plugin: P) -> P:
        plugin._declared_options = options  # type: ignore[attr-defined]
        return plugin

    return declare


def declared_options(plugin: object) -> type[Options] | None:
    declared: type[Options] | None = getattr(plugin, "__dict__", {}).get("_declared_options")
    return declared
