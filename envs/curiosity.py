"""A bonus for frames unlike those seen so far, by counting their hashes (Tang et al., 2017)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from procgen_kit.plugins.catalogue import register_wrapper
from procgen_kit.sampling.batched import (
    BatchedEnv,
    Ends,
    Observations,
    Rewards,
    RewardShaping,
    picture_space,
)

TABLE_BITS = 18
SHADES = 8  # In each channel's histogram.


class Curiosity(RewardShaping):
    """Adds `bonus` / √n, where n counts the frames so far with this one's colour histogram.

    A histogram is of every other row and column, and counts only in powers of two.
    All the envs share the counts. An ending step gets nothing: its frame is the next episode's.
    """

    def __init__(self, env: BatchedEnv, bonus: NonNegativeFloat = 0.01) -> None:
        super().__init__(env)
        channels = picture_space(env, np.uint8).shape[-1]
        self.bonus, self.counts = bonus, np.zeros(2**TABLE_BITS, np.uint32)
        self.hashing = np.random.default_rng(0).integers(
            2**64, size=(channels, SHADES), dtype=np.uint64
        )

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        _, powers = np.frexp(histograms(observations))
        places = (powers.astype(np.uint64) * self.hashing).sum((1, 2)) >> (64 - TABLE_BITS)
        np.add.at(self.counts, places[~ends], 1)
        return rewards + ~ends * self.bonus / np.sqrt(np.maximum(self.counts[places], 1))

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = state["counts"]


def histograms(frames: Observations) -> NDArray[Any]:
    """[N, channels, SHADES], by one count over all of the frames."""
    shades = frames[:, ::2, ::2].transpose(0, 3, 1, 2).copy() // (256 // SHADES)
    count, channels = shades.shape[:2]
    bins = shades + SHADES * np.arange(count * channels).reshape(count, channels, 1, 1)
    found = np.bincount(bins.ravel(), minlength=count * channels * SHADES)
    return found.reshape(count, channels, SHADES)


register_wrapper("curiosity", Curiosity)
