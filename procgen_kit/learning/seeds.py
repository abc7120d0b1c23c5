"""Split a run's seed into independent random streams. Adjacent seeds give unrelated streams."""

import random
from enum import IntEnum
from typing import Any

import numpy as np
import torch


class Stream(IntEnum):
    LEARNING = 0
    LEVELS = 1
    TESTS = 2
    ROLLOUT = 3
    RUNNERS = 4
    WRAPPERS = 5
    LEVEL_SAMPLER = 6


def seed_sequence(seed: int, stream: Stream, key: int = 0) -> np.random.SeedSequence:
    """Return the seeds of one stream. Each `key`, such as a step, gives independent seeds."""
    return np.random.SeedSequence(seed, spawn_key=(stream, key))


def wrapper_seeds(levels: np.random.SeedSequence) -> np.random.Generator:
    """Return a source of seeds for the wrappers of the envs whose levels come from `levels`."""
    key = (*levels.spawn_key, Stream.WRAPPERS, 0)
    return np.random.default_rng(np.random.SeedSequence(levels.entropy, spawn_key=key))


def seed_all(sequence: np.random.SeedSequence) -> None:
    """Seed the global RNGs. RLlib's seeding is not used because it disables cuDNN's autotuning."""
    for_python, for_numpy, for_torch = sequence.generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.manual_seed(for_torch)


def generator_states() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def load_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])
