"""Phasic Policy Gradient (Cobbe et al., 2020), with one network for the policy and the value.

The policy phase is PPO. Every `aux_interval` batches, an auxiliary phase replays those batches and
trains the whole network on the value loss, while a KL penalty keeps the policy from changing.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import tree
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import register_trainable
from torch import Tensor

from algorithms.batched_ppo import BatchedPPO, PPOPolicy, PPOSettings
from algorithms.optimizers import Optimizers
from algorithms.replay import Replay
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

    def optimizer(self) -> Optimizers:
        """Create separate optimisers for the two phases, whose gradients have little in common."""
        self.replay = Replay()  # Too large to checkpoint, so it is empty after a resume.
        s, num_actions = self.settings, self.action_space.n
        self.detached = find_heads(self.model, num_actions).value if s.detach_value_head else []
        if s.detach_value_head and not self.detached:
            raise ValueError(
                "detach_value_head needs to know the value head. Mark it with value_head() "
                "(docs/models.md), or set detach_value_head: false."
            )
        self.aux_augment = self.augmenter(s.aux_augmentations)
        self.aux_optimizers = self.new_optimizers()
        return super().optimizer() + self.aux_optimizers

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        s = self.settings
        batch = self.with_advantages(samples)
        self.replay.add(batch["obs"], batch)
        stored, gib = len(self.replay.batches), self.replay.nbytes / 2**30
        aux_due = stored >= s.aux_interval or gib * (stored + 1) / stored > s.replay_gib

        # For the progress bar. The forward-only pass in `outputs` counts as a third of an epoch.
        passes = s.num_epochs + (stored * (s.aux_epochs + 1 / 3) if aux_due else 0)
        with self.network.expecting(len(samples) * passes):
            with self.value_detached():
                stats = self.improve(batch) | {"replay_gib": gib}
            if aux_due:
                stats |= self.auxiliary_phase() | {"aux_batches": stored}
                self.replay = Replay()
        return {"learner_stats": stats}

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
        table = self.replay.table()
        table["row"] = torch.arange(len(table["value_targets"]), device=self.device)
        table["old_logits"], values = self.outputs(table)

        lr = scheduled(s.aux_lr, s.aux_lr_schedule, self.now)
        history = []
        for minibatch in self.network.minibatches(table, s.aux_minibatch_size, s.aux_epochs):
            steps = self.replay.with_observations(minibatch)
            # The replay lacks the actions and rewards that a model's own losses may read.
            stats = self.network.backward(self.aux_losses, steps, model_losses=False)
            history.append({"aux_loss": stats["total_loss"]})
            self.descend(self.aux_optimizers, lr)

        # Measure the phase's effect on a sample of steps, in eval mode and without augmentation.
        steps = next(self.network.minibatches(table, 2 * s.aux_minibatch_size, epochs=1))
        logits, after = self.network.evaluate(self.replay.with_observations(steps))
        before = values[steps["row"]]
        return averaged(history) | {
            "aux_vf_loss_before": 0.5 * (before - steps["value_targets"]).square().mean(),
            "aux_vf_loss_after": 0.5 * (after - steps["value_targets"]).square().mean(),
            "aux_kl": losses.kl_divergence(steps["old_logits"], logits).mean(),
        }

    def outputs(self, table: Columns) -> tuple[Tensor, Tensor]:
        """Return the current network's logits and values for every row of `table`, in order."""
        results = [
            (steps["row"], *self.network.evaluate(self.replay.with_observations(steps)))
            for steps in self.network.minibatches(table, self.settings.aux_minibatch_size, epochs=1)
        ]
        order, logits, values = map(torch.cat, zip(*results, strict=True))
        return logits[order.argsort()], values[order.argsort()]

    def aux_losses(self, steps: Columns) -> dict[str, Tensor]:
        logits, values = self.network(steps | {"obs": self.aux_augment(steps["obs"])})
        vf_loss = 0.5 * (values - steps["value_targets"]).square()
        kl = losses.kl_divergence(steps["old_logits"], logits)
        return {"total_loss": vf_loss + self.settings.aux_kl_coeff * kl}


def _detach_inputs(head: Any, arguments: Any, keywords: Any) -> Any:
    inputs = arguments, keywords
    return tree.map_structure(lambda x: x.detach() if isinstance(x, Tensor) else x, inputs)


class BatchedPPG(BatchedPPO):
    Settings = PPGSettings
    Policy = PPGPolicy

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        print(
            "Note: checkpoints do not hold the replay buffer, so the next auxiliary phase is after "
            f"aux_interval ({self.settings.aux_interval}) new batches."
        )


register_trainable("BatchedPPG", BatchedPPG)
