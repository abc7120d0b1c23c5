"""Hold a fast way of running a model against the plain way, and leave no trace of that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from procgen_kit.learning.seeds import generator_states, load_generator_states

Pass = Callable[[], tuple[Tensor, ...]]


def relative_error(model: nn.Module, fast: Pass, plain: Pass) -> float:
    """How far `fast` is from `plain`: the worst over the outputs and, in learning, the gradient."""
    # The fast way goes first, or it could pass by finding the right answer in reused memory.
    found, expected = _outcome(model, fast), _outcome(model, plain)
    errors = [
        ((one - other).norm() / (other.norm() + 1e-12)).nan_to_num(torch.inf).item()
        for one, other in zip(found, expected, strict=True)
        if other.isfinite().all()  # A model that has diverged is not the fast way's fault.
    ]
    return max(errors, default=0.0)


def _outcome(model: nn.Module, run: Pass) -> list[Tensor]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    with _without_trace(model), _zeros_nudged(weights):
        outputs = torch.cat([each.flatten() for each in run()])
        if not outputs.requires_grad:
            return [outputs]
        mixture = torch.linspace(1, 2, len(outputs), device=outputs.device)
        gradients = torch.autograd.grad(outputs @ mixture, weights, materialize_grads=True)
        return [outputs.detach(), torch.cat([each.flatten() for each in gradients])]


@contextmanager
def _without_trace(model: nn.Module) -> Iterator[None]:
    """The model works on copies of its buffers: a half-built loss may hold the real ones."""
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
def _zeros_nudged(weights: list[nn.Parameter]) -> Iterator[None]:
    """A zero gain hides its branch. With a zero bias, rounding tips every black pixel's ReLU."""
    zeros = [weight.data for weight in weights if not weight.any()]
    for each in zeros:
        each.normal_(std=0.01)
    try:
        yield
    finally:
        for each in zeros:
            each.zero_()
