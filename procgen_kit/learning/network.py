"""Run a policy's network: device transfers, memory layout, precision and micro-batches.

The policy defines the loss. This module only decides how the loss is computed efficiently.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import tree
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from procgen_kit.learning.execution.config import DTYPES, ExecutionConfig
from procgen_kit.learning.execution.gpu import CudaGraph, LossScaler, to_device
from procgen_kit.learning.execution.kernels.library import KernelError, load_library
from procgen_kit.learning.execution.kernels.recorder import OperationRecorder
from procgen_kit.learning.execution.self_check import relative_error


@dataclass(frozen=True)
class Recurrence:
    state_size: int
    envs: int
    longest_sequence: int

    def sequence_length(self, steps: int) -> int:
        """Return the longest allowed length that divides `steps`, so that no padding is needed."""
        return max(n for n in range(1, min(steps, self.longest_sequence) + 1) if steps % n == 0)

    def sequences(self, column: Tensor) -> Tensor:
        """Reshape a batch's flat [T × N] column to [sequences, length].

        A sequence is consecutive steps of one env. At an episode start in it, the state is reset.
        """
        by_env = column.reshape(-1, self.envs).T
        return by_env.reshape(-1, self.sequence_length(by_env.shape[1]))


Columns = dict[str, Any]
"""A batch as named tensors, each with one row per step. `Dict` observations are nested dicts."""
Forward = Callable[[Columns], tuple[Tensor, ...]]
"""Maps a batch to logits, values and, for a recurrent model, each sequence's final state."""
Loss = Callable[[Columns], Mapping[str, Tensor]]

# The relative error against plain fp32 that `Network._self_check` allows: well above rounding.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.3}
_FRAMES_CHECKED = 16


def select_rows(columns: Any, index: Any) -> Any:
    """Index every array in a nested structure by `index`. Plain integers are passed through."""
    return tree.map_structure(lambda c: c if isinstance(c, int) else c[index], columns)


def gather_rows(columns: Columns, rows: Tensor) -> Columns:
    """Do as `select_rows` does, but copy each tensor's rows whole and not element by element."""
    return tree.map_structure(
        lambda c: c.index_select(0, rows) if isinstance(c, Tensor) else select_rows(c, rows),
        columns,
    )


def count_rows(columns: Any) -> int:
    return len(next(each for each in tree.flatten(columns) if not isinstance(each, int)))


def _round_to_sequences(count: int, columns: Columns) -> int:
    """Round a row count down to a whole number of sequences, with a minimum of one sequence."""
    length: int = columns.get("sequence_length", 1)
    return max(1, count // length) * length


class Network:
    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        device: torch.device,
        execution: ExecutionConfig,
        recurrence: Recurrence | None = None,
    ) -> None:
        self.model, self.device = model, device
        self.execution, self.recurrence = execution, recurrence
        self.on_progress: Callable[[float], None] = lambda fraction: None
        """Called after each micro-batch with the fraction of the update done. May raise to stop."""
        self._forward = forward
        self._rows_done, self._rows_total = 0.0, 1.0
        self._expecting = False
        self._checked_modes: set[tuple[bool, bool]] = set()
        self._scaler = LossScaler(model, device, enabled=execution.precision == "fp16")
        self._graph: CudaGraph | None = None
        if execution.channels_last:
            for weight in model.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def __call__(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Return logits [B, A] and values [B], as fp32 whatever precision the model ran in."""
        logits, values, *_ = self._outputs(columns)
        return logits, values

    def load(self, arrays: Mapping[str, Any]) -> Columns:
        """Convert NumPy arrays to tensors on the network's device, keeping their dtypes."""
        return tree.map_structure(lambda array: to_device(array, self.device), dict(arrays.items()))

    @torch.no_grad()
    def act(self, arrays: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Run the model in eval mode. Return logits, values and any recurrent state, on the CPU."""
        if self.model.training:
            self.model.eval()
        columns = self.load(arrays)
        state_size = self.recurrence.state_size if self.recurrence else 0
        if state_size and "state" not in columns:
            columns["state"] = torch.zeros(count_rows(columns), state_size, device=self.device)
        if self.execution.cuda_graphs and not self._graph and not is_in_torch_dispatch_mode():
            self._capture_graph(columns)
        if self._graph and self._graph.accepts(columns):
            stacked = self._graph.replay(columns)
        else:
            stacked = self._stacked_outputs(columns)
        actions = stacked.shape[1] - 1 - state_size
        logits, values, state = stacked.cpu().split((actions, 1, state_size), dim=1)
        return (logits, values[:, 0], state) if state_size else (logits, values[:, 0])

    @torch.no_grad()
    def evaluate(self, minibatch: Columns) -> tuple[Tensor, Tensor]:
        """Return a minibatch's logits and values, in eval mode, leaving them on the device."""
        self.model.eval()
        outputs = []
        for micro_batch in self._micro_batches(minibatch):
            outputs.append(self(micro_batch))
            self._report_progress(count_rows(micro_batch) / 3)  # A forward pass is 1/3 of the cost.
        logits, values = map(torch.cat, zip(*outputs, strict=True))
        return logits, values

    def minibatches(
        self, batch: Columns, size: int, epochs: int, shuffle: bool = True
    ) -> Iterator[Columns]:
        """Yield near-equal minibatches of at most `size` rows, covering each row once per epoch.

        A recurrent model gets whole sequences, end to end, and a `sequence_length` entry.
        """
        count = count_rows(batch)
        if not self._expecting:
            self._rows_done, self._rows_total = 0, count * epochs
        sequences = torch.arange(count, device=self.device)[:, None]
        if self.recurrence:
            sequences = self.recurrence.sequences(sequences)
            batch = batch | {"sequence_length": sequences.shape[1]}
        per_epoch = -(-count // _round_to_sequences(size, batch))
        for epoch in range(epochs):
            if shuffle or epoch == 0:
                order = torch.randperm(len(sequences), device=self.device)
            for index in order.tensor_split(per_epoch):
                yield gather_rows(batch, sequences[index].flatten())

    @contextmanager
    def expecting(self, count: float) -> Iterator[None]:
        """Inside this block, report progress as the fraction of `count` rows processed so far."""
        self._rows_done, self._rows_total, self._expecting = 0, count, True
        try:
            yield
        finally:
            self._expecting = False

    def backward(self, loss: Loss, minibatch: Columns) -> dict[str, Tensor]:
        """Set the gradients to those of the mean of `loss(minibatch)["total_loss"]`.

        `loss` returns named tensors with one value per row; this method returns their means.
        `loss` is called on micro-batches, so no row's value may depend on another row.
        """
        try:
            return self._backward(loss, minibatch)
        except KernelError as why:
            self._fall_back(str(why))
            return self._backward(loss, minibatch)

    def _backward(self, loss: Loss, minibatch: Columns) -> dict[str, Tensor]:
        self.model.train()
        self.model.zero_grad()
        count = count_rows(minibatch)
        means: dict[str, Any] = defaultdict(float)
        for micro_batch in self._micro_batches(minibatch):
            share = count_rows(micro_batch) / count
            terms = loss(micro_batch)
            self._scaler.scale(terms["total_loss"].mean() * share).backward()
            for name, term in terms.items():
                means[name] += term.detach().float().mean() * share
            self._report_progress(count_rows(micro_batch))
        self._scaler.unscale_gradients()
        return dict(means)

    def _report_progress(self, count: float) -> None:
        self._rows_done += count
        self.on_progress(min(1.0, self._rows_done / self._rows_total))

    def _outputs(self, columns: Columns) -> tuple[Tensor, ...]:
        if is_in_torch_dispatch_mode():  # Skip the C kernels, which a FLOP counter cannot see.
            return self._run(columns, replace(self.execution, cpu_kernels=False))
        mode = self.model.training, torch.is_grad_enabled()
        if self.execution.fallback and mode not in self._checked_modes:
            self._checked_modes.add(mode)
            rows = _round_to_sequences(_FRAMES_CHECKED, columns)
            self._self_check(select_rows(columns, slice(rows)))
        return self._run(columns, self.execution)

    def _run(
        self, columns: Columns, execution: ExecutionConfig, poison: bool = False
    ) -> tuple[Tensor, ...]:
        with ExitStack() as stack:
            if execution.cpu_kernels:
                stack.enter_context(OperationRecorder(load_library(), poison))
            elif execution.precision != "fp32":
                # Autocast's cache is off, because a CUDA graph would keep casts of old weights.
                dtype = DTYPES[execution.precision]
                stack.enter_context(torch.autocast(self.device.type, dtype, cache_enabled=False))
            outputs = self._forward(columns)
        return tuple(each.float() for each in outputs)

    def _stacked_outputs(self, columns: Columns) -> Tensor:
        """Return all outputs as the columns of one tensor, so that one transfer fetches them."""
        micro_batches = self._micro_batches(columns)
        return torch.cat([torch.column_stack(self._outputs(each)) for each in micro_batches])

    def _self_check(self, columns: Columns) -> None:
        try:
            error = relative_error(
                self.model,
                lambda: self._run(columns, self.execution, poison=True),
                lambda: self._run(columns, ExecutionConfig()),
            )
        except Exception as failure:  # A bug in the model itself is raised again by the next pass.
            self._fall_back(f"the self-check raised an error: {_first_line(failure)}")
        else:
            if error > _TOLERANCES[self.execution.precision]:
                self._fall_back(f"the model's results differ from plain fp32's by {error:.0%}")

    def _capture_graph(self, columns: Columns) -> None:
        """Capture a CUDA graph for this input shape. Other shapes run without the graph."""
        try:
            self._graph = CudaGraph(self._stacked_outputs, columns)
        except RuntimeError as error:
            self.execution = replace(self.execution, cuda_graphs=False)
            print(f"Note: acting without a CUDA graph: {_first_line(error)}")

    def _fall_back(self, why: str) -> None:
        assert self.execution.fallback
        print(f"Note: switching from {self.execution} to {self.execution.fallback}, since {why}.")
        self.execution, self._graph = self.execution.fallback, None

    def _micro_batches(self, columns: Columns) -> Iterator[Columns]:
        count = count_rows(columns)
        size = _round_to_sequences(self.execution.micro_batch_size or count, columns)
        for start in range(0, count, size):
            yield select_rows(columns, slice(start, start + size))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def clip_gradients(model: nn.Module, most: float | None) -> Tensor:
    """Clip the gradients to a maximum global norm of `most`. Returns the norm before clipping."""
    return nn.utils.clip_grad_norm_(model.parameters(), most or torch.inf)


def averaged(statistics: list[dict[str, Tensor]]) -> dict[str, float]:
    """Return each statistic's mean. This synchronises with the GPU, so call it once per update."""
    return {
        name: torch.stack([s[name] for s in statistics]).mean().item() for name in statistics[0]
    }
