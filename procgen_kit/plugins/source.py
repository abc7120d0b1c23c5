"""Inspect a plugin's code: its own methods, their parameters, and the names that they mention."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

_LIBRARIES = ("ray", "procgen_kit", "torch", "gym", "gymnasium", "abc", "builtins")


def is_from_library(cls: type) -> bool:
    """Whether `cls` belongs to the kit or to a library that plugins build on."""
    return cls.__module__.partition(".")[0] in _LIBRARIES


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    """Whether a function or a class's constructor has `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def own_methods(plugin: Any) -> Iterator[tuple[type, str, CodeType]]:
    """Yield the class, name and code of each method that is not from the kit or a library."""
    for base in type(plugin).__mro__:
        if not is_from_library(base):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                if code := getattr(inspect.unwrap(function), "__code__", None):  # type: ignore[arg-type]
                    yield base, name, code


def defines(plugin: Any, method: str) -> bool:
    return any(name == method for _, name, _ in own_methods(plugin))


def mentions(plugin: Any, name: str) -> bool:
    """Whether any of the plugin's own methods, other than one called `name`, uses that name."""
    return any(name in _names(code) for _, method, code in own_methods(plugin) if method != name)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A comprehension or a nested function.
            yield from _names(constant)
        elif isinstance(constant, str):
            yield constant
