"""Compare an optimised way of running a model with plain fp32, without side effects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from procgen_kit.learning.execution.config import ExecutionConfig
from procgen_kit.learning.seeds import generator_states, load_generator_states

Pass = Callable[[], tuple[Tensor, Sequence[Tensor]]]
"""Runs the model. Returns a number to differentiate, and the results to compare."""

# The relative error against plain fp32 that is allowed: well above rounding.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.3}
# In fp32, each parameter's gradient is also compared alone. Rounding flips a few ReLUs, and one
# flip matters more to a small parameter.
_PARAMETER_TOLERANCE = 0.1
# A gradient below this fraction of the typical one may be only rounding, as a bias's is before
# batch norm.
_NEGLIGIBLE_GRADIENT = 0.01
_MASKED = 1e8  # A larger output is the logit of a masked action.


class _Results(NamedTuple):
    values: Tensor
    buffers: Tensor
    gradients: dict[str, Tensor]


def find_difference(
    model: nn.Module, execution: ExecutionConfig, fast: Pass, plain: Pass
) -> str | None:
    """Describe how `fast` differs from `plain`, or return None if it is only by rounding."""
    # Run `fast` first. Otherwise it could pass by reading `plain`'s results from reused memory.
    found, expected = _results(model, fast), _results(model, plain)
    pairs = [(found.values, expected.values), (found.buffers, expected.buffers)]
    pairs.append((_joined([*found.gradients.values()]), _joined([*expected.gradients.values()])))
    if (error := max(_relative_error(*pair) for pair in pairs)) > _TOLERANCES[execution.precision]:
        return f"the model's results differ from plain fp32's{_amount(error)}"
    if execution.precision == "fp32":
        typical = pairs[-1][1].square().mean().sqrt().item()
        for name, gradient in expected.gradients.items():
            floor = _NEGLIGIBLE_GRADIENT * typical * gradient.numel() ** 0.5
            error = _relative_error(found.gradients[name], gradient, floor)
            if error > _PARAMETER_TOLERANCE:
                return f"the gradient of {name} differs from plain fp32's{_amount(error)}"
    return None


def weighted_sum(outputs: Sequence[Tensor]) -> Tensor:
    """Return a number whose gradient involves every finite element of `outputs`."""
    joined = _joined(outputs).clamp(-_MASKED, _MASKED)
    return joined @ torch.linspace(1, 2, len(joined), device=joined.device)


def _amount(error: float) -> str:
    return f" by {error:.0%}" if error < torch.inf else ""


def _relative_error(actual: Tensor, reference: Tensor, floor: float = 0) -> float:
    if reference.isnan().any():  # Do not blame the fast path for a model that has diverged.
        return 0
    compared = reference.abs() < _MASKED
    difference, size = (actual - reference)[compared].norm(), reference[compared].norm()
    return (difference / (size + floor + 1e-12)).nan_to_num(torch.inf, torch.inf).item()


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten().float() for each in tensors] or [torch.zeros(1)])


def _results(model: nn.Module, run: Pass) -> _Results:
    weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
    with preserve_state(model), _perturb_zero_weights([*weights.values()]):
        objective, values = run()
        gradients = {}
        if objective.requires_grad:
            found = torch.autograd.grad(objective, [*weights.values()], materialize_grads=True)
            gradients = dict(zip(weights, found, strict=True))
        return _Results(_joined(values).detach(), _joined([*model.buffers()]).detach(), gradients)


@contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Restore RNGs and buffers on exit. Buffers are swapped, as autograd may hold the originals."""
    generators = generator_states()
    buffers = [(m, *named) for m in model.modules() for named in m.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        load_generator_states(generators)
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


@contextmanager
def _perturb_zero_weights(weights: list[nn.Parameter]) -> Iterator[None]:
    """Temporarily add noise to parameters that are all zero, because they spoil the comparison.

    A zero gain hides errors in its branch. A zero bias lets rounding flip ReLUs on black pixels.
    """
    zeros = [weight.data for weight in weights if not weight.any()]
    for each in zeros:
        each.normal_(std=0.01)
    try:
        yield
    finally:
        for each in zeros:
            each.zero_()
