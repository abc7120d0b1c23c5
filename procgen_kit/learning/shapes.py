"""Catch the broadcast of [B, 1] against [B], which gives a [B, B] loss and no error."""

import torch
from torch import Tensor

from evaluator.documents.errors import Failure

FIX = "Make each [B, 1] tensor [B], with [:, 0]."


def check_no_expansion(**arguments: Tensor | float) -> None:
    """Raise if broadcasting `arguments` together would give a larger shape than any of theirs."""
    shapes = {name: each.shape for name, each in arguments.items() if isinstance(each, Tensor)}
    if len(distinct := set(shapes.values())) <= 1:
        return
    result = torch.broadcast_tensors(*(torch.empty(each, device="meta") for each in distinct))[0]
    if result.numel() > max(each.numel() for each in distinct):
        listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise Failure(f"these shapes would broadcast to {list(result.shape)}: {listed}. {FIX}")
