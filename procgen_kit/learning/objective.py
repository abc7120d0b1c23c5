"""Reduce a policy's per-step loss terms to their means, and add the model's own losses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from evaluator.documents.errors import Failure

Scalars = dict[str, Tensor]


def overrides(model: Any, method: str) -> bool:
    """Whether `model`'s class replaces this method of RLlib's `ModelV2`."""
    function = getattr(type(model), method, None)
    return callable(function) and function.__qualname__ != f"ModelV2.{method}"


def auxiliary_losses(extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return those of a model's extra outputs that are losses, under their names in the metrics."""
    return {f"model_{name}": term for name, term in extras.items() if name.endswith("_loss")}


def mean_terms(terms: Mapping[str, Tensor], weights: Tensor | None) -> Scalars:
    """Return the `row_means` of what a policy's loss function returned."""
    if not isinstance(terms, Mapping) or "total_loss" not in terms:
        raise Failure('the loss function should return a dict that has "total_loss".')
    return row_means(terms, weights)


def row_means(terms: Mapping[str, Tensor], weights: Tensor | None) -> Scalars:
    """Return each term's mean over the rows. `weights`, if given, multiply the rows first."""

    def mean(term: Tensor) -> Tensor:
        if weights is None or not term.dim():
            return term.float().mean()
        return (term.movedim(0, -1) * weights).mean()

    return {name: mean(term) for name, term in terms.items()}


def with_model_losses(
    means: Scalars, auxiliary: Scalars, model: Any, batch: Mapping[str, Any]
) -> Scalars:
    """Return `means` with `auxiliary` and the model's `custom_loss` added to `total_loss`."""
    total = sum(auxiliary.values(), means["total_loss"])
    means = means | auxiliary
    if overrides(model, "custom_loss"):
        returned = model.custom_loss([total], batch)
        (changed,) = returned if isinstance(returned, list | tuple) else (returned,)
        if changed.numel() != 1:
            raise Failure(
                f"the model's custom_loss returned the shape {list(changed.shape)}, not one "
                "number. Take the mean of your term before adding it."
            )
        means["model_custom_loss"], total = (changed - total).sum(), changed.sum()
    return means | {"total_loss": total}


def model_metrics(model: Any) -> dict[str, Any]:
    """Return the result of the model's `metrics()`, under its names in the metrics."""
    metrics = model.metrics() if overrides(model, "metrics") else {}
    return {f"model_{name}": value for name, value in metrics.items()}


def as_scalars(metrics: Mapping[str, Any], device: torch.device) -> Scalars:
    tensors = {name: torch.as_tensor(value, device=device) for name, value in metrics.items()}
    return {name: value.detach().float().mean() for name, value in tensors.items()}
