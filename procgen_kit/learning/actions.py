"""From logits to actions."""

import torch
from torch import Tensor


def choose(
    logits: Tensor, temperature: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """One action a row, drawn from softmax(logits / temperature); the likeliest at 0.

    By the Gumbel-max trick, which unlike `torch.multinomial` needs no wait for the device.
    """
    noise = -torch.empty_like(logits).exponential_(generator=generator).clamp_(min=1e-20).log()
    return (logits + temperature * noise).argmax(-1)
