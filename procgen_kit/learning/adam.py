"""Adam, with epsilon applied as in either TensorFlow or torch."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Adam(torch.optim.Adam):
    """Adds epsilon to √v after v's bias correction (style `torch`) or before it (`tensorflow`).

    So TensorFlow's epsilon acts as ε / √(1 - β₂ᵗ): 32 times as large as torch's on the first
    step, and still 1.3 times as large on the thousandth.
    """

    def __init__(self, weights: Iterable[Tensor], epsilon: float, style: str) -> None:
        super().__init__(weights, eps=epsilon, foreach=True)
        self._epsilon, self._style = epsilon, style

    def _accelerator_graph_capture_health_check(self) -> None:
        """Skip torch's check if the weights are on the CPU: it would start CUDA for nothing."""
        if not self.param_groups[0]["params"][0].is_cpu:
            super()._accelerator_graph_capture_health_check()

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        if self._style == "tensorflow":
            # Step counts are kept on the host, so reading one does not wait for the device.
            done = max((int(state["step"]) for state in self.state.values()), default=0)
            group["eps"] = self._epsilon / math.sqrt(1 - group["betas"][1] ** (done + 1))
        try:
            with torch.no_grad():  # Skip torch's wrapper, which imports torch._dynamo (3 s).
                return inspect.unwrap(torch.optim.Adam.step)(self, closure)
        finally:
            group["eps"] = self._epsilon
