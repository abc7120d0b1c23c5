"""Seed the random generators of envs, wrappers and spaces from the run's seed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

_SEEDS: ContextVar[np.random.Generator | None] = ContextVar("seeds", default=None)


@contextmanager
def seeds_from(generator: np.random.Generator | None) -> Iterator[None]:
    """Within this context, `next_seed` draws from `generator`."""
    token = _SEEDS.set(generator)
    try:
        yield
    finally:
        _SEEDS.reset(token)


def next_seed() -> int | None:
    """Return a new seed, or None if no run is building its envs."""
    generator = _SEEDS.get()
    return None if generator is None else int(generator.integers(2**31))


def seed_generators(env: Any) -> None:
    """Seed one env's or wrapper's `np_random` and spaces, unless their author already has."""
    if _SEEDS.get() is None:
        return
    for space in (env.observation_space, env.action_space):
        if space._np_random is None:
            space.seed(next_seed())
    base = getattr(env, "unwrapped", env)
    if getattr(base, "_np_random", False) is None:
        base.np_random = np.random.default_rng(next_seed())


def call_old_seed_method(env: Any) -> None:
    """Call `seed(n)`, through which RLlib seeded a wrapper in 2020."""
    if callable(getattr(type(env), "seed", None)) and (seed := next_seed()) is not None:
        with suppress(AttributeError):  # It may forward the call to an env without that method.
            env.seed(seed)
