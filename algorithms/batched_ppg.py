"""Phasic Policy Gradient (Cobbe et al., 2020), with one network.

The policy phase is PPO. Every so many batches, an auxiliary phase goes over all of them again and
fits the value through the whole network, while a KL penalty holds the policy where it was.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import register_trainable
from torch import Tensor

from algorithms.batched_ppo import BatchedPPO, PPOPolicy, PPOSettings
from algorithms.heads import heads
from algorithms.replay import Replay
from procgen_kit.experiment.listed import Augmentations
from procgen_kit.experiment.settings import Schedule
from procgen_kit.learning import losses
from procgen_kit.learning.network import Columns, averaged
from procgen_kit.learning.schedules import scheduled


class PPGSettings(PPOSettings):
    PERIODS = ("aux_interval",)

    num_epochs: PositiveInt = 1
    vf_clip_param: PositiveFloat | None = None
    detach_value_head: bool = True  # In the policy phase, the value's loss trains only its head.
    aux_interval: PositiveInt = 32  # Batches between auxiliary phases,
    replay_gib: PositiveFloat = 8.0  # or fewer, if they would take more memory than this.
    aux_epochs: PositiveInt = 6
    aux_minibatch_size: PositiveInt = 1024
    aux_lr: NonNegativeFloat = 5e-4
    aux_lr_schedule: Schedule | None = None
    aux_kl_coeff: NonNegativeFloat = 1.0  # The paper's β_clone.
    aux_augmentations: Augmentations = ()


class PPGPolicy(PPOPolicy):
    settings: PPGSettings

    def optimizer(self) -> list[torch.optim.Optimizer]:
        """Each phase has its own, since their gradients have little in common."""
        self.replay = Replay()  # Too large for checkpoints: a resumed run begins a new phase.
        self.value_heads = [
            layer for layer in heads(self.model, self.action_space.n) if layer.out_features == 1
        ]
        if self.settings.detach_value_head and not self.value_heads:
            raise ValueError(
                "detach_value_head needs the value to come from an nn.Linear with one output. "
                "Give your model one, or set detach_value_head: false."
            )
        self.aux_augment = self.augmenter(self.settings.aux_augmentations)
        self.aux_optimizers = self.new_optimizers()
        return super().optimizer() + self.aux_optimizers

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        s, batch = self.settings, self.with_advantages(samples)
        self.replay.add(samples["obs"], batch)
        kept, gib = len(self.replay.batches), self.replay.nbytes / 2**30
        due = kept >= s.aux_interval or gib * (kept + 1) / kept > s.replay_gib

        passes = s.num_epochs + due * kept * (s.aux_epochs + 1 / 3)  # The third is for `outputs`.
        with self.network.expecting(len(samples) * passes):
            with self.value_detached():
                stats = self.improve(batch) | {"replay_gib": gib}
            if due:
                stats |= self.auxiliary_phase() | {"aux_batches": kept}
                self.replay = Replay()
        return {"learner_stats": stats}

    @contextmanager
    def value_detached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for head in self.value_heads if self.settings.detach_value_head else ():
                stack.enter_context(head.register_forward_pre_hook(lambda _, x: x[0].detach()))
            yield

    def auxiliary_phase(self) -> dict[str, Any]:
        s, table = self.settings, self.replay.table()
        table["row"] = torch.arange(len(table["value_targets"]), device=self.device)
        table["old_logits"], values = self.outputs(table)

        lr, history = scheduled(s.aux_lr, s.aux_lr_schedule, self.now), []
        for minibatch in self.network.minibatches(table, s.aux_minibatch_size, s.aux_epochs):
            stats = self.network.backward(self.aux_losses, self.replay.with_observations(minibatch))
            history.append({"aux_loss": stats["total_loss"]})
            self.descend(self.aux_optimizers, lr)

        # What the phase did, on a sample of the steps, unaugmented and as in acting.
        steps = next(self.network.minibatches(table, 2 * s.aux_minibatch_size, epochs=1))
        logits, after = self.network.evaluate(self.replay.with_observations(steps))
        return averaged(history) | {
            "aux_vf_loss_before": 0.5
            * (values[steps["row"]] - steps["value_targets"]).square().mean(),
            "aux_vf_loss_after": 0.5 * (after - steps["value_targets"]).square().mean(),
            "aux_kl": losses.kl_divergence(steps["old_logits"], logits).mean(),
        }

    def outputs(self, table: Columns) -> tuple[Tensor, Tensor]:
        """The network's logits and values for each row, as it is now."""
        found = [
            (steps["row"], *self.network.evaluate(self.replay.with_observations(steps)))
            for steps in self.network.minibatches(table, self.settings.aux_minibatch_size, epochs=1)
        ]
        order, logits, values = map(torch.cat, zip(*found, strict=True))
        return logits[order.argsort()], values[order.argsort()]

    def aux_losses(self, steps: Columns) -> dict[str, Tensor]:
        logits, values = self.network(steps | {"obs": self.aux_augment(steps["obs"])})
        vf_loss = 0.5 * (values - steps["value_targets"]).square()
        kl = losses.kl_divergence(steps["old_logits"], logits)
        return {"total_loss": vf_loss + self.settings.aux_kl_coeff * kl}


class BatchedPPG(BatchedPPO):
    Settings = PPGSettings
    Policy = PPGPolicy


register_trainable("BatchedPPG", BatchedPPG)
