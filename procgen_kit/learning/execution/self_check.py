"""Compare an optimised way of running a model with plain fp32, without side effects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from procgen_kit.learning.seeds import generator_states, load_generator_states

Pass = Callable[[], tuple[Tensor, ...]]


def relative_error(model: nn.Module, fast: Pass, plain: Pass) -> float:
    """Return the larger relative error of `fast` against `plain`: in the outputs or gradient."""
    # Run `fast` first. Otherwise it could pass by reading `plain`'s results from reused memory.
    found, expected = _outputs_and_gradient(model, fast), _outputs_and_gradient(model, plain)
    errors = [
        ((actual - reference).norm() / (reference.norm() + 1e-12)).nan_to_num(torch.inf).item()
        for actual, reference in zip(found, expected, strict=True)
        if reference.isfinite().all()  # Do not blame `fast` for a model that has diverged.
    ]
    return max(errors, default=0.0)


def _outputs_and_gradient(model: nn.Module, run: Pass) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with _preserve_state(model), _perturb_zero_weights(weights):
        outputs = torch.cat([each.flatten() for each in run()])
        if not outputs.requires_grad:
            return [outputs]
        coefficients = torch.linspace(1, 2, len(outputs), device=outputs.device)
        gradients = torch.autograd.grad(outputs @ coefficients, weights, materialize_grads=True)
        return [outputs.detach(), torch.cat([each.flatten() for each in gradients])]


@contextmanager
def _preserve_state(model: nn.Module) -> Iterator[None]:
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
