"""Auxiliary losses: extra heads that learn from the features that the policy head reads.

To add one, subclass `AuxiliaryLoss` in a new file, and register it, as `inverse_dynamics.py` does.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
import tree
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from procgen_kit.experiment.listed import AuxiliaryLossList
from procgen_kit.learning.heads import auxiliary_head, find_heads, linear_layers
from procgen_kit.learning.network import Columns
from procgen_kit.plugins.scan import BadReturnValue
from procgen_kit.rllib.policy import BatchedPolicy

_UNSUITABLE_MODEL = (
    "the auxiliary loss {} needs a policy head that begins with an nn.Linear and has one input row "
    "per step. Mark one with policy_head() (docs/models.md), or remove the loss."
)


class AuxiliaryLoss(ABC):
    """The constructor's parameters after `policy` are the loss's options in YAML."""

    def __init__(self, policy: BatchedPolicy, coeff: NonNegativeFloat = 1.0) -> None:
        self.policy = policy
        self.num_actions = int(policy.action_space.n)
        self.coeff = coeff

    @abstractmethod
    def make_head(self, features: int) -> nn.Module:
        """Return a module that maps [B, features] to this loss's predictions."""

    def targets(self, batch: Columns) -> Columns:
        """Return new [T, N, ...] columns for `loss`, computed from a whole [T, N, ...] batch."""
        return {}

    @abstractmethod
    def loss(self, predictions: Tensor, steps: Columns) -> Tensor:
        """Return each step's loss, [B], without the coefficient."""


class AuxiliaryLosses:
    """A policy's listed losses. Their heads join its model, which trains and saves them."""

    def __init__(self, policy: BatchedPolicy, listed: AuxiliaryLossList) -> None:
        self.policy = policy
        self.losses: dict[str, AuxiliaryLoss] = policy.make_auxiliary_losses(listed)
        self.heads: dict[str, nn.ModuleList] = {}
        """Each loss's heads: one for each of `layers`, of which an ensemble has several."""
        self.layers: list[nn.Linear] = []
        """The first layer of each policy head. Its input is the features."""
        if self.losses:
            heads = find_heads(policy.model, policy.action_space.n).policy
            first_layers = [layer for head in heads for layer in linear_layers(head)[:1]]
            self.layers = [layer for layer in first_layers if layer.in_features]  # Not a lazy one.
        for name, loss in self.losses.items():
            if not self.layers:
                raise ValueError(_UNSUITABLE_MODEL.format(name))
            self.heads[name] = nn.ModuleList(loss.make_head(x.in_features) for x in self.layers)
            self._add_to_model(f"{name}_heads", self.heads[name])
            for attribute, value in vars(loss).items():
                if isinstance(value, nn.Module) and value not in policy.model.modules():
                    self._add_to_model(f"{name}_{attribute}", value)

    def _add_to_model(self, name: str, module: nn.Module) -> None:
        self.policy.model.add_module(name, auxiliary_head(module).to(self.policy.device))

    def targets(self, batch: Columns, hidden: tuple[str, ...] = ()) -> Columns:
        """Return every loss's new columns for `batch`, without showing them the `hidden` ones."""
        shown = {name: column for name, column in batch.items() if name not in hidden}
        by_time = tree.map_structure(self.policy.by_time, shown)
        columns: Columns = {}
        edits = _count_edits(by_time)
        for name, loss in self.losses.items():
            try:
                targets = loss.targets(by_time)
            except KeyError as error:
                if error.args[0] not in hidden:
                    raise
                raise BadReturnValue(
                    f"{name}'s targets read {error}, which an augmentation changes later. Read "
                    "that column from `steps`, in loss().",
                    loss.targets,
                ) from None
            _refuse_edits(by_time, edits, loss.targets)
            for key, column in targets.items():
                if key in batch | columns:
                    message = f"{name}'s target {key!r} has a column's name. Give it a new one."
                    raise BadReturnValue(message, loss.targets)
                if column.shape[:2] != (wanted := by_time["rewards"].shape):
                    raise BadReturnValue(
                        f"{name}'s target {key!r} has the shape {list(column.shape)}. It should "
                        f"begin with [T, N], which is {list(wanted)}.",
                        loss.targets,
                    )
                columns[key] = column.flatten(0, 1)
        return columns

    def forward(self, steps: Columns) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Run the policy's network. Return its logits and values, and each loss as `NAME_loss`."""
        inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        with ExitStack() as stack:
            for layer in self.layers:
                hook = layer.register_forward_pre_hook(lambda m, x: inputs[m].append(x[0]))
                stack.enter_context(hook)
            logits, values = self.policy.network(steps)
        features = [one_row_per_step(inputs[layer], len(logits)) for layer in self.layers]
        terms, edits = {}, _count_edits(steps)
        for name, loss in self.losses.items():
            pairs = zip(self.heads[name], features, strict=True)
            errors = [loss.loss(head(x), steps) for head, x in pairs if x is not None]
            if not errors:
                raise ValueError(_UNSUITABLE_MODEL.format(name))
            _refuse_edits(steps, edits, loss.loss)
            if errors[0].shape != values.shape:
                raise BadReturnValue(
                    f"the auxiliary loss {name} returned the shape {list(errors[0].shape)} for "
                    f"{len(values)} steps. Return one number for each step.",
                    loss.loss,
                )
            if torch.is_grad_enabled() and not errors[0].requires_grad:
                raise BadReturnValue(
                    f"the auxiliary loss {name} has no gradient. Compute it from `predictions`, "
                    "with no argmax, detach or NumPy on the way.",
                    loss.loss,
                )
            terms[f"{name}_loss"] = torch.stack(errors).mean(0)
        return logits, values, terms

    def add_to(self, total: Tensor, terms: dict[str, Tensor]) -> Tensor:
        """Return `total` plus each of `forward`'s terms, multiplied by its coefficient."""
        for name, loss in self.losses.items():
            total = total + loss.coeff * terms[f"{name}_loss"]
        return total


def _count_edits(columns: Columns) -> dict[str, int]:
    tensors = {name: x for name, x in columns.items() if isinstance(x, Tensor)}
    return {name: x._version for name, x in tensors.items() if not x.is_inference()}


def _refuse_edits(columns: Columns, before: dict[str, int], hook: Any) -> None:
    now = _count_edits(columns)
    if edited := [name for name in before if now.get(name) != before[name]]:
        raise BadReturnValue(
            f"{hook.__qualname__} changes the column {edited[0]!r} in place, which the policy "
            "learns from too. Work on a .clone() of it.",
            hook,
        )


def one_row_per_step(calls: list[Tensor], rows: int) -> Tensor | None:
    """Join a layer's inputs in the latest pass as [rows, features], or return None if impossible.

    A recurrent model may call the layer once per time step. Earlier calls are the self-check's.
    """
    latest = calls[-(rows // len(calls[-1])) :] if calls else []
    if latest and all(x.dim() == 2 and len(x) * len(latest) == rows for x in latest):
        return torch.stack(latest, dim=1).flatten(0, 1).float()
    return None
