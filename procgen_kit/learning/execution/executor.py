"""Run a model's forward pass under an execution config, and change the config if it fails."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from evaluator.documents.errors import Failure
from procgen_kit.learning.columns import Columns, round_to_sequences, select_rows
from procgen_kit.learning.execution.config import DTYPES, ExecutionConfig
from procgen_kit.learning.execution.kernels.library import KernelError, load_library
from procgen_kit.learning.execution.kernels.recorder import OperationRecorder
from procgen_kit.learning.execution.self_check import Pass, find_difference, weighted_sum
from procgen_kit.learning.execution.weight_casts import WeightCasts
from procgen_kit.notes import note

Forward = Callable[[Columns], tuple[Any, ...]]
"""Maps a batch to logits, values, any recurrent state, and optionally a dict of extra outputs."""

_FRAMES_CHECKED = 16
_VIEW_ERROR = "view size is not compatible"


class Outputs(NamedTuple):
    logits: Tensor
    values: Tensor
    state: Tensor | None
    """For a recurrent model, each sequence's final state."""
    extras: dict[str, Tensor]

    @classmethod
    def of(cls, returned: tuple[Any, ...]) -> "Outputs":
        """Name the results of a `Forward`, and convert 16-bit floats to fp32."""
        extras = returned[-1] if isinstance(returned[-1], dict) else {}
        logits, values, *state = (each.float() for each in returned if each is not extras)
        extras = {name: x.float() if x.is_floating_point() else x for name, x in extras.items()}
        return cls(logits, values, state[0] if state else None, extras)

    @property
    def for_acting(self) -> list[Tensor]:
        return [each for each in (self.logits, self.values, self.state) if each is not None]


class Executor:
    def __init__(
        self, model: nn.Module, forward: Forward, device: torch.device, config: ExecutionConfig
    ) -> None:
        self.config = config
        self._model, self._forward, self._device = model, forward, device
        self._checked_modes: set[tuple[bool, bool]] = set()
        self._checking = False
        self._weight_casts: dict[ExecutionConfig, WeightCasts] = {}
        if config.channels_last:
            self._lay_out_weights(torch.channels_last)

    def run(self, columns: Columns) -> Outputs:
        """Run the model. Its first pass in each mode is compared with plain fp32."""
        if self._checking:
            return self._run(columns, self.config)
        mode = self._model.training, torch.is_grad_enabled()
        counting = is_in_torch_dispatch_mode()  # A FLOP counter should not count the check.
        if self.config.fallback and mode not in self._checked_modes and not counting:
            self._checked_modes.add(mode)
            rows = round_to_sequences(_FRAMES_CHECKED, columns)
            self._check_outputs(select_rows(columns, slice(rows)))
        try:
            return self._run(columns, self.config)
        except RuntimeError as error:
            if not (_VIEW_ERROR in str(error) and self.config.channels_last):
                raise
        self._lay_out_weights(torch.contiguous_format)
        plain = self.config.fallback if self.config.cpu_kernels else self.config
        assert plain
        why = "the model calls view() on a feature map, where reshape() would allow channels-last"
        self._switch(replace(plain, channels_last=False), why)
        return self._run(columns, self.config)

    def run_plain(self, columns: Columns) -> Outputs:
        return self._run(columns, ExecutionConfig())

    def check_loss(self, loss: Callable[[Columns], Mapping[str, Tensor]], steps: Columns) -> None:
        """Compare the CPU kernels with torch on the mean terms of a loss, and on its gradients."""

        def run() -> tuple[Tensor, list[Tensor]]:
            means = loss(steps)
            return means["total_loss"], list(means.values())

        if self.config.cpu_kernels and self.config.fallback and not is_in_torch_dispatch_mode():
            self._check(run)

    def recover(self, error: Exception) -> bool:
        """Switch to the fallback config if that may avoid `error`. Return whether it did so."""
        if isinstance(error, Failure) and not isinstance(error, KernelError):
            return False
        if not self.config.fallback or _is_out_of_memory(error):  # A fallback needs more memory.
            return False
        why = str(error) if isinstance(error, KernelError) else f"it failed: {first_line(error)}"
        self._switch(self.config.fallback, why)
        return True

    def _run(self, columns: Columns, config: ExecutionConfig) -> Outputs:
        with ExitStack() as stack:
            # Under a FLOP counter, skip the C kernels, whose operations it cannot see.
            if config.cpu_kernels and not is_in_torch_dispatch_mode():
                stack.enter_context(OperationRecorder(load_library(), poison=self._checking))
            elif config.precision != "fp32":
                # Autocast's cache is off, because a CUDA graph would keep casts of old weights.
                dtype = DTYPES[config.precision]
                stack.enter_context(torch.autocast(self._device.type, dtype, cache_enabled=False))
                if not torch.is_grad_enabled():
                    if config not in self._weight_casts:  # Each config has its dtype and layout.
                        self._weight_casts[config] = WeightCasts(self._model, dtype)
                    stack.enter_context(self._weight_casts[config].in_use())
            returned = self._forward(columns)
        return Outputs.of(returned)

    def _check_outputs(self, columns: Columns) -> None:
        def run() -> tuple[Tensor, list[Tensor]]:
            outputs = self.run(columns)
            tensors = [*outputs.for_acting, *outputs.extras.values()]
            return weighted_sum(tensors), tensors

        self._check(run)

    def _check(self, run: Pass) -> None:
        fast = self.config
        assert fast.fallback
        passes = self._checking_under(fast)(run), self._checking_under(ExecutionConfig())(run)
        try:
            difference = find_difference(self._model, fast, *passes)
        except Exception as error:  # A bug in the model itself is raised again by the next pass.
            if not self.recover(error):
                raise
        else:
            if difference:
                self._switch(fast.fallback, difference)

    @contextmanager
    def _checking_under(self, config: ExecutionConfig) -> Iterator[None]:
        usual, self.config, self._checking = self.config, config, True
        try:
            yield
        finally:
            self.config, self._checking = usual, False

    def _switch(self, config: ExecutionConfig, why: str) -> None:
        note(f"switching from {self.config} to {config}, since {why}.")
        self.config = config

    def _lay_out_weights(self, layout: torch.memory_format) -> None:
        for weight in self._model.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.contiguous(memory_format=layout)


def _is_out_of_memory(error: Exception) -> bool:
    """CUDA's own allocations, cuBLAS's and the CPU allocator's fail with a plain `RuntimeError`."""
    signs = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(sign in str(error) for sign in signs)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
