"""Adam, with its epsilon where either framework has it."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Adam(torch.optim.Adam):
    """torch adds epsilon to √v after correcting v's bias, and TensorFlow before.

    So TensorFlow's acts as ε / √(1 - β₂ᵗ): 32 times as large on the first step, and still 1.3
    times on the thousandth.
    """

    def __init__(self, weights: Iterable[Tensor], epsilon: float, style: str) -> None:
        super().__init__(weights, eps=epsilon)
        self._epsilon, self._style = epsilon, style

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        if self._style == "tensorflow":
            # The counts are kept on the host, so reading one does not wait for the device.
            done = max((int(state["step"]) for state in self.state.values()), default=0)
            group["eps"] = self._epsilon / math.sqrt(1 - group["betas"][1] ** (done + 1))
        try:
            with torch.no_grad():  # torch's own wrapper does this, and imports torch._dynamo.
                return inspect.unwrap(torch.optim.Adam.step)(self, closure)
        finally:
            group["eps"] = self._epsilon
