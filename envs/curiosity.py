"""A count-based exploration bonus for novel frames, using hashing (Tang et al., 2017)."""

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
    image_space,
)

TABLE_BITS = 18
SHADES = 8  # The number of bins in each channel's histogram.


class Curiosity(RewardShaping):
    """Adds `bonus` / √n, where n is the number of frames seen with the same colour histogram.

    Histograms use every second row and column, and round each bin to a power of two. All envs
    share the counts. An episode's last step gets no bonus: its frame belongs to the next episode.
    """

    def __init__(self, env: BatchedEnv, bonus: NonNegativeFloat = 0.01) -> None:
        super().__init__(env)
        channels = image_space(env, np.uint8).shape[-1]
        self.bonus = bonus
        self.counts = np.zeros(2**TABLE_BITS, np.uint32)
        self.hashing = np.random.default_rng(0).integers(0, 2**64, (channels, SHADES), np.uint64)

    def shape(self, observations: Observations, rewards: Rewards, ends: Ends) -> NDArray[Any]:
        _, powers = np.frexp(histograms(observations))
        buckets = (powers.astype(np.uint64) * self.hashing).sum((1, 2)) >> (64 - TABLE_BITS)
        np.add.at(self.counts, buckets[~ends], 1)
        return rewards + ~ends * self.bonus / np.sqrt(np.maximum(self.counts[buckets], 1))

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = state["counts"]


def histograms(frames: Observations) -> NDArray[Any]:
    """Return each frame's colour histogram, [N, channels, SHADES], using a single `bincount`."""
    shades = frames[:, ::2, ::2].transpose(0, 3, 1, 2).copy() // (256 // SHADES)
    count, channels = shades.shape[:2]
    bins = shades + SHADES * np.arange(count * channels).reshape(count, channels, 1, 1)
    totals = np.bincount(bins.ravel(), minlength=count * channels * SHADES)
    return totals.reshape(count, channels, SHADES)


register_wrapper("curiosity", Curiosity)
