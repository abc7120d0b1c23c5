"""Phasic Policy Gradient (Cobbe et al., 2020), with one network for the policy and the value.

The policy phase is PPO. Every `aux_interval` batches, an auxiliary phase replays those batches and
trains the whole network on the value loss, while a KL penalty keeps the policy from changing.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import tree
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from ray.tune.registry import register_trainable
from torch import Tensor

from algorithms.batched_ppo import BatchedPPO, PPOPolicy, PPOSettings
from algorithms.optimizers import ModelOptimizer
from algorithms.replay import ReplayBuffer
from procgen_kit.experiment.listed import Augmentations
from procgen_kit.experiment.settings import Schedule
from procgen_kit.learning import losses
from procgen_kit.learning.heads import find_heads
from procgen_kit.learning.network import Columns, averaged
from procgen_kit.learning.schedules import scheduled


class PPGSettings(PPOSettings):
    PERIODS = ("aux_interval",)

    num_epochs: PositiveInt = 1
    vf_clip_param: PositiveFloat | None = None
    detach_value_head: bool = True  # In the policy phase, value loss trains only the value head.
    aux_interval: PositiveInt = 32  # The number of batches between auxiliary phases.
    replay_gib: PositiveFloat = 8.0  # The auxiliary phase starts early to stay within this.
    aux_epochs: PositiveInt = 6
    aux_minibatch_size: PositiveInt = 1024
    aux_lr: NonNegativeFloat = 5e-4
    aux_lr_schedule: Schedule | None = None
    aux_kl_coeff: NonNegativeFloat = 1.0  # The KL penalty's coefficient: β_clone in the paper.
    aux_augmentations: Augmentations = ()


class PPGPolicy(PPOPolicy):
    settings: PPGSettings

    def setup(self) -> None:
        super().setup()
        s = self.settings
        self.replay = ReplayBuffer(self, max_gib=math.inf)  # `update` empties it in time.
        self.aux_augment = self.augmenter(s.aux_augmentations)
        # The two phases' gradients have little in common, so each has its own optimiser.
        self.aux_optimizer = ModelOptimizer(self.model, self.action_space.n, s)
        self.detached = []
        if s.detach_value_head:
            self.detached = find_heads(self.model, self.action_space.n, refuse_doubt=True).value
            if not self.detached:
                raise ValueError(
                    "detach_value_head needs to know the value head. Mark it with value_head() "
                    "(docs/models.md), or set detach_value_head: false."
                )

    def optimizer(self) -> list[torch.optim.Optimizer]:
        return self.model_optimizer.parts + self.aux_optimizer.parts

    def update(self, batch: Columns) -> dict[str, Any]:
        s = self.settings
        self.replay.add(batch)
        stored = len(self.replay.batches)
        gib = self.replay.gib
        aux_due = stored >= s.aux_interval or gib * (stored + 1) / stored > s.replay_gib

        # For the progress bar. The forward-only pass in `outputs` counts as a third of an epoch.
        passes = s.num_epochs + (stored * (s.aux_epochs + 1 / 3) if aux_due else 0)
        with self.network.expecting(len(batch["actions"]) * passes):
            with self.value_detached():
                stats = super().update(batch) | {"replay_gib": gib}
            if aux_due:
                stats |= self.auxiliary_phase() | {"aux_batches": stored}
                self.replay.clear()
        return stats

    @contextmanager
    def value_detached(self) -> Iterator[None]:
        """Within this context, `detach_value_head` stops value gradients reaching the trunk."""
        with ExitStack() as stack:
            for head in self.detached:
                hook = head.register_forward_pre_hook(_detach_inputs, with_kwargs=True)
                stack.enter_context(hook)
            yield

    def auxiliary_phase(self) -> dict[str, Any]:
        """Train on the whole replay for `aux_epochs` epochs, and return the statistics to log."""
        s = self.settings
        table = {"row": torch.arange(len(self.replay))}
        table["action_dist_inputs"], table["values_before"] = self.outputs(table)

        lr = scheduled(s.aux_lr, s.aux_lr_schedule, self.now)
        history = []
        for steps in self.replayed(table, s.aux_minibatch_size, s.aux_epochs):
            stats = self.network.backward(self.aux_losses, steps, model_losses=False)
            history.append({"aux_loss": stats["total_loss"]})
            self.aux_optimizer.step(lr)

        # Measure the phase's effect on a sample of steps, in eval mode and without augmentation.
        steps = next(self.replayed(table, 2 * s.aux_minibatch_size, epochs=1))
        logits, values = self.network.evaluate(steps)
        targets = steps["value_targets"]
        return averaged(history) | {
            "aux_vf_loss_before": 0.5 * (steps["values_before"] - targets).square().mean(),
            "aux_vf_loss_after": 0.5 * (values - targets).square().mean(),
            "aux_kl": losses.kl_divergence(steps["action_dist_inputs"], logits).mean(),
        }

    def replayed(self, table: Columns, size: int, epochs: int) -> Iterator[Columns]:
        """Yield minibatches of the replay's rows, with the columns of `table` added."""
        for minibatch in self.network.minibatches(table, size, epochs):
            yield self.replay.rows(minibatch["row"]) | minibatch

    def outputs(self, table: Columns) -> tuple[Tensor, Tensor]:
        """Return the current network's logits and values for every row of `table`, in order."""
        results = [
            (steps["row"], *self.network.evaluate(steps))
            for steps in self.replayed(table, self.settings.aux_minibatch_size, epochs=1)
        ]
        order, logits, values = map(torch.cat, zip(*results, strict=True))
        in_order = self.network.load({"order": order.argsort()})["order"]
        return logits[in_order], values[in_order]

    def aux_losses(self, steps: Columns) -> dict[str, Tensor]:
        steps = self.aux_augment.steps(steps)
        logits, values = self.network(steps)
        vf_loss = 0.5 * (values - steps["value_targets"]).square()
        kl = losses.kl_divergence(steps["action_dist_inputs"], logits)
        return {"total_loss": vf_loss + self.settings.aux_kl_coeff * kl}


def _detach_inputs(head: Any, arguments: Any, keywords: Any) -> Any:
    inputs = arguments, keywords
    return tree.map_structure(lambda x: x.detach() if isinstance(x, Tensor) else x, inputs)


class BatchedPPG(BatchedPPO):
    Settings = PPGSettings
    Policy = PPGPolicy


register_trainable("BatchedPPG", BatchedPPG)
