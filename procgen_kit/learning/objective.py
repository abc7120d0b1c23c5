"""Reduce a policy's per-step loss terms to their means, and add the model's own losses."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from evaluator.documents.errors import Failure
from procgen_kit.learning.columns import Columns, gather_rows
from procgen_kit.learning.execution.gpu import to_device
from procgen_kit.notes import note_once

Scalars = dict[str, Tensor]


def overrides(model: Any, method: str) -> bool:
    """Whether a model, or a model's class, replaces this method of RLlib's `ModelV2`."""
    function = getattr(model if isinstance(model, type) else type(model), method, None)
    return callable(function) and function.__qualname__ != f"ModelV2.{method}"


def extra_outputs(model: Any) -> dict[str, Tensor]:
    """Return the named extra outputs of the model's latest forward pass."""
    return dict(model.extra_outputs()) if overrides(model, "extra_outputs") else {}


def auxiliary_losses(extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return those of a model's extra outputs that are losses, under their names in the metrics."""
    return {f"model_{name}": term for name, term in extras.items() if name.endswith("_loss")}


def refuse_untrained_losses(extras: Mapping[str, Tensor], total_loss: Tensor | None) -> None:
    """Refuse an extra output of a learning pass that is named as a loss, but trains nothing."""
    for name, term in extras.items():
        if name.endswith("_loss"):
            if not term.requires_grad:
                raise Failure(
                    f"the model's {name} trains nothing, because it has no gradient. Compute it "
                    "from the layers' outputs, or give it a name without `loss`."
                )
        elif "loss" in name.lower() and term.requires_grad and not _depends_on(total_loss, term):
            raise Failure(
                f"the model's {name!r} is not trained. End its name with _loss to train it, or "
                "give it a name without `loss`."
            )


def _depends_on(total: Tensor | None, term: Tensor) -> bool:
    if total is None or not total.requires_grad:
        return False
    return torch.autograd.grad(total, term, retain_graph=True, allow_unused=True)[0] is not None


def mean_terms(terms: Mapping[str, Tensor], weights: Tensor | None) -> Scalars:
    """Return the `row_means` of what a policy's loss function returned."""
    if not isinstance(terms, Mapping) or "total_loss" not in terms:
        raise Failure('the loss function should return a dict that has "total_loss".')
    if weights is not None and not terms["total_loss"].dim():
        raise Failure(
            "total_loss is one number, so loss_weights cannot weight its rows. Return one value "
            "for each row, and leave the mean to backward()."
        )
    return row_means(terms, weights)


def row_means(terms: Mapping[str, Tensor], weights: Tensor | None) -> Scalars:
    """Return each term's mean over the rows. `weights`, if given, multiply the rows first."""

    def mean(term: Tensor) -> Tensor:
        if weights is None or not term.dim():
            return term.float().mean()
        return (term.movedim(0, -1) * weights).mean()

    return {name: mean(term) for name, term in terms.items()}


def with_auxiliary_losses(means: Scalars, auxiliary: Scalars) -> Scalars:
    """Return `means` and `auxiliary` together, with the latter added to `total_loss`."""
    return means | auxiliary | {"total_loss": sum(auxiliary.values(), means["total_loss"])}


def systematic_draw(expected: Tensor, count: int) -> Tensor:
    """Return `count` rows, each as often as `expected` says on average. That sums to `count`."""
    edges = expected.double().cumsum(0)
    points = torch.arange(count, device=edges.device) + torch.rand_like(edges[0])
    return torch.searchsorted(edges, points).clamp(max=len(edges) - 1)


def resampled_by_weight(steps: Columns) -> Columns:
    """Draw as many rows again, in proportion to `loss_weights`, which are then all 1.

    A plain mean over the result, times the mean weight, is an unbiased estimate of the weighted
    mean over `steps`. The draw is systematic, and keeps a recurrent model's sequences whole.
    """
    weights = steps["loss_weights"]
    sequences = torch.arange(len(weights), device=weights.device)
    sequences = sequences.reshape(-1, steps.get("sequence_length", 1))
    chances = weights[sequences[:, 0]]
    drawn = systematic_draw(chances / chances.mean(), len(chances))
    ones = torch.ones_like(weights)
    return gather_rows(steps | {"loss_weights": ones}, sequences[drawn].flatten())


def with_custom_loss(means: Scalars, model: Any, batch: Columns, weight: Tensor | float) -> Scalars:
    """Add to `total_loss` the change that the model's `custom_loss` makes, times `weight`."""
    total = means["total_loss"]
    returned = model.custom_loss([total], batch)
    (changed,) = returned if isinstance(returned, list | tuple) else (returned,)
    if changed.numel() != 1:
        raise Failure(
            f"the model's custom_loss returned the shape {list(changed.shape)}, not one number. "
            "Take the mean of your term before adding it."
        )
    change = weight * (changed - total).sum()
    return means | {"model_custom_loss": change, "total_loss": total + change}


def model_metrics(model: Any) -> dict[str, Any]:
    """Return the result of the model's `metrics()`, under its names in the metrics."""
    metrics = model.metrics() if overrides(model, "metrics") else {}
    return {f"model_{name}": value for name, value in flat_numbers(metrics)}


def flat_numbers(metrics: Mapping[str, Any] | None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the numeric entries of `metrics`, with the keys of nested dicts joined by `_`."""
    for key, value in (metrics or {}).items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from flat_numbers(value, f"{name}_")
        elif isinstance(value, int | float | list | tuple) or hasattr(value, "dtype"):
            yield name, value
        else:
            note_once(f"the model's metric {name!r} is not logged, because it is not a number.")


def as_scalars(metrics: Mapping[str, Any], device: torch.device) -> Scalars:
    tensors = {name: to_device(value, device) for name, value in metrics.items()}
    return {name: value.detach().float().mean() for name, value in tensors.items()}
