"""PPO that learns from a sample of each batch, drawn mostly from the steps with large advantages.

A step's policy gradient and value gradient are both proportional to its advantage, and most
advantages are small. Importance weights keep the expected gradient equal to the whole batch's.
"""

from collections.abc import Iterator
from typing import Any

import torch
from pydantic import Field, PositiveFloat, field_validator
from ray.tune.registry import register_trainable
from torch import Tensor

from algorithms.batched_ppo import BatchedPPO, PPOPolicy, PPOSettings
from algorithms.running_std import RunningStd
from procgen_kit.experiment.settings import Fraction
from procgen_kit.learning.network import Columns
from procgen_kit.learning.objective import systematic_draw


class PrioritizedSettings(PPOSettings):
    # The fraction of the batch that each epoch learns from.
    sample_fraction: float = Field(default=0.5, gt=0, le=1)
    priority_floor: PositiveFloat = 0.5  # The lowest priority, relative to the advantages' RMS.
    advantage_std_decay: Fraction = 0.95  # Per batch. 0 uses only the current batch's spread.

    @field_validator("shuffle_batch_per_epoch")
    @classmethod
    def _check_shuffled(cls, shuffle: bool) -> bool:
        if not shuffle:
            raise ValueError(
                "PrioritizedPPO draws a new sample in each epoch, so set this to true."
            )
        return shuffle


class PrioritizedPolicy(PPOPolicy):
    settings: PrioritizedSettings

    def setup(self) -> None:
        super().setup()
        self.advantage_std = RunningStd(self.settings.advantage_std_decay).to(self.device)

    def minibatches(self, batch: Columns) -> Iterator[Columns]:
        """Yield a new sample in each epoch: of steps, or of a recurrent model's whole sequences."""
        s = self.settings
        raw = batch["advantages"]
        sequences = self.network.sequences(batch)
        count = max(1, round(s.sample_fraction * len(sequences)))
        floor = s.priority_floor**2 * raw.square().mean() + 1e-20
        priorities = (raw.square()[sequences].mean(1) + floor).sqrt()
        chances = inclusion_probabilities(priorities, count)

        weights = torch.empty_like(raw)
        weights[sequences] = (count / len(sequences) / chances)[:, None]
        batch = batch | {"loss_weights": weights}  # `Network.backward` weights each row's loss.
        if s.standardize_advantages:
            # A batch with no reward has only the critic's noise, which must not be scaled up.
            batch["advantages"] = (raw - raw.mean()) / (self.advantage_std(raw) + 1e-8)

        with self.network.expecting(sequences[:count].numel() * s.num_epochs):
            for _ in range(s.num_epochs):
                drawn = sequences
                if count < len(sequences):
                    drawn = sequences[systematic_sample(chances, count)]
                yield from self.network.minibatches_of(batch, drawn, s.minibatch_size)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"advantage_std": self.advantage_std.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.advantage_std.load_state_dict(state["advantage_std"])


def inclusion_probabilities(priorities: Tensor, count: int) -> Tensor:
    """Return probabilities that sum to `count`: proportional to `priorities`, but at most 1."""
    # If the k highest priorities are capped, the others share count - k. The right k is the one
    # that gives the largest scale.
    totals_without_highest = priorities.sort().values.cumsum(0).flip(0)[:count]
    shares = count - torch.arange(count, device=priorities.device)
    return (priorities * (shares / totals_without_highest).max()).clamp(max=1)


def systematic_sample(chances: Tensor, count: int) -> Tensor:
    """Return `count` distinct rows, each drawn with its probability. `chances` sums to `count`."""
    order = torch.randperm(len(chances), device=chances.device)
    return order[systematic_draw(chances[order], count)]


class PrioritizedPPO(BatchedPPO):
    Settings = PrioritizedSettings
    Policy = PrioritizedPolicy


register_trainable("PrioritizedPPO", PrioritizedPPO)
