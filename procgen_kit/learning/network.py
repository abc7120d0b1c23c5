"""How a network is run: transfers, memory layout, precision and micro-batches.

A policy says what its loss is; this piece says nothing of the maths, and changes none of it.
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

from procgen_kit.learning.execution.config import TYPES, ExecutionConfig
from procgen_kit.learning.execution.gpu import Graph, LossScale, to_device
from procgen_kit.learning.execution.kernels.compiling import NoKernels, compiled
from procgen_kit.learning.execution.kernels.deferring import Deferring
from procgen_kit.learning.execution.self_check import relative_error


@dataclass(frozen=True)
class Recurrence:
    state_size: int
    envs: int
    longest_sequence: int

    def sequence_length(self, steps: int) -> int:
        """The longest that divides `steps`, so that no sequence needs padding."""
        return max(n for n in range(1, min(steps, self.longest_sequence) + 1) if steps % n == 0)

    def sequences(self, column: Tensor) -> Tensor:
        """A batch's flat [T × N] column as [sequences, length].

        A sequence is one env's steps, and runs on through episodes' ends: the model resets there.
        """
        by_env = column.reshape(-1, self.envs).T
        return by_env.reshape(-1, self.sequence_length(by_env.shape[1]))


Columns = dict[str, Any]
"""Tensors by name, all with one row a step. `Dict` observations are nested."""
Forward = Callable[[Columns], tuple[Tensor, ...]]
"""Logits, values and, from a recurrent model, the state that each sequence ends in."""
Loss = Callable[[Columns], Mapping[str, Tensor]]

# How far a tuning may be from plain fp32, on a few frames. Rounding alone stays well within these.
_TOLERANCES, _FRAMES_CHECKED = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.3}, 16


def select_rows(columns: Any, index: Any) -> Any:
    """The same rows of every array in a nested structure. A plain number holds for all rows."""
    return tree.map_structure(lambda c: c if isinstance(c, int) else c[index], columns)


def count_rows(columns: Any) -> int:
    return len(next(each for each in tree.flatten(columns) if not isinstance(each, int)))


def _whole_sequences(count: int, columns: Columns) -> int:
    """The most rows up to `count` that split no sequence, but at least one sequence's."""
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
        self.model, self.device, self.execution, self.recurrence = (
            model,
            device,
            execution,
            recurrence,
        )
        self.on_progress: Callable[[float], None] = lambda fraction: None
        """Told, after each micro-batch, how much of the update is done. It may raise to stop it."""
        self._forward = forward
        self._rows_done, self._rows_due, self._expecting = 0.0, 1.0, False
        self._checked: set[tuple[bool, bool]] = set()
        self._scale = LossScale(model, device, enabled=execution.precision == "fp16")
        self._graph: Graph | None = None
        if execution.channels_last:
            for weight in model.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def __call__(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Logits [B, A] and values [B], in fp32 whatever the precision inside."""
        logits, values, *_ = self._outputs(columns)
        return logits, values

    def load(self, arrays: Mapping[str, Any]) -> Columns:
        """NumPy arrays as tensors on the device, of the same types."""
        return tree.map_structure(lambda array: to_device(array, self.device), dict(arrays.items()))

    @torch.no_grad()
    def act(self, arrays: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Logits, values and any next state, on the CPU, with the model in evaluation mode."""
        if self.model.training:
            self.model.eval()
        columns, state_size = (
            self.load(arrays),
            self.recurrence.state_size if self.recurrence else 0,
        )
        if state_size and "state" not in columns:
            columns["state"] = torch.zeros(count_rows(columns), state_size, device=self.device)
        if self.execution.cuda_graphs and not self._graph and not is_in_torch_dispatch_mode():
            self._record_graph(columns)
        graph = self._graph
        fetched = graph.replay(columns) if graph and graph.fits(columns) else self._joined(columns)
        actions = fetched.shape[1] - 1 - state_size
        logits, values, state = fetched.cpu().split((actions, 1, state_size), dim=1)
        return (logits, values[:, 0], state) if state_size else (logits, values[:, 0])

    @torch.no_grad()
    def evaluate(self, minibatch: Columns) -> tuple[Tensor, Tensor]:
        """Logits and values as in acting, but for a minibatch, and left on the device."""
        self.model.eval()
        outputs = []
        for piece in self._micro_batches(minibatch):
            outputs.append(self(piece))
            self._advance(count_rows(piece) / 3)  # A pass with gradients costs three without.
        logits, values = map(torch.cat, zip(*outputs, strict=True))
        return logits, values

    def minibatches(
        self, batch: Columns, size: int, epochs: int, shuffle: bool = True
    ) -> Iterator[Columns]:
        """Every row once an epoch, in minibatches of `size`, or evenly just under it.

        For a recurrent model they hold whole sequences, one after another, and `sequence_length`.
        """
        count = count_rows(batch)
        if not self._expecting:
            self._rows_done, self._rows_due = 0, count * epochs
        units = torch.arange(count, device=self.device)[:, None]
        if self.recurrence:
            units = self.recurrence.sequences(units)
            batch = batch | {"sequence_length": units.shape[1]}
        pieces = -(-count // _whole_sequences(size, batch))
        for epoch in range(epochs):
            if shuffle or epoch == 0:
                order = torch.randperm(len(units), device=self.device)
            for index in order.tensor_split(pieces):
                yield select_rows(batch, units[index].flatten())

    @contextmanager
    def expecting(self, count: float) -> Iterator[None]:
        """Within this, progress runs once from 0 to 1, over `count` rows of `backward`."""
        self._rows_done, self._rows_due, self._expecting = 0, count, True
        try:
            yield
        finally:
            self._expecting = False

    def backward(self, loss: Loss, minibatch: Columns) -> dict[str, Tensor]:
        """Set the gradients to those of the mean of `loss(minibatch)["total_loss"]`.

        `loss` gives named tensors of one value a row; their means over the minibatch come back.
        It is called on pieces of the minibatch, so no row's value may depend on another row.
        """
        try:
            return self._backward(loss, minibatch)
        except NoKernels as why:
            self._fall_back(str(why))
            return self._backward(loss, minibatch)

    def _backward(self, loss: Loss, minibatch: Columns) -> dict[str, Tensor]:
        self.model.train()
        self.model.zero_grad()
        count = count_rows(minibatch)
        means: dict[str, Any] = defaultdict(float)
        for piece in self._micro_batches(minibatch):
            share = count_rows(piece) / count
            terms = loss(piece)
            self._scale.scaled(terms["total_loss"].mean() * share).backward()
            for name, term in terms.items():
                means[name] += term.detach().float().mean() * share
            self._advance(count_rows(piece))
        self._scale.unscale_gradients()
        return dict(means)

    def _advance(self, count: float) -> None:
        self._rows_done += count
        self.on_progress(min(1.0, self._rows_done / self._rows_due))

    def _outputs(self, columns: Columns) -> tuple[Tensor, ...]:
        if is_in_torch_dispatch_mode():  # As when FLOPs are counted. It would miss the kernels'.
            return self._run(columns, replace(self.execution, cpu_kernels=False))
        use = self.model.training, torch.is_grad_enabled()
        if self.execution.fallback and use not in self._checked:
            self._checked.add(use)
            self._check(select_rows(columns, slice(_whole_sequences(_FRAMES_CHECKED, columns))))
        return self._run(columns, self.execution)

    def _run(
        self, columns: Columns, execution: ExecutionConfig, poison: bool = False
    ) -> tuple[Tensor, ...]:
        with ExitStack() as stack:
            if execution.cpu_kernels:
                stack.enter_context(Deferring(compiled(), poison))
            elif execution.precision != "fp32":
                kind = TYPES[execution.precision]  # A graph must not keep a cast of old weights.
                stack.enter_context(torch.autocast(self.device.type, kind, cache_enabled=False))
            outputs = self._forward(columns)
        return tuple(each.float() for each in outputs)

    def _joined(self, columns: Columns) -> Tensor:
        """Each row's outputs side by side, to be fetched in one transfer."""
        pieces = self._micro_batches(columns)
        return torch.cat([torch.column_stack(self._outputs(each)) for each in pieces])

    def _check(self, columns: Columns) -> None:
        try:
            error = relative_error(
                self.model,
                lambda: self._run(columns, self.execution, poison=True),
                lambda: self._run(columns, ExecutionConfig()),
            )
        except Exception as failure:  # If it is the model's own, the next pass raises it again.
            self._fall_back(f"that way fails: {_first_line(failure)}")
        else:
            if error > _TOLERANCES[self.execution.precision]:
                self._fall_back(f"the model's results differ from plain fp32's by {error:.0%}")

    def _record_graph(self, columns: Columns) -> None:
        """For inputs of this first size. Others, as at the end of a rollout, run without it."""
        try:
            self._graph = Graph(self._joined, columns)
        except RuntimeError as error:
            self.execution = replace(self.execution, cuda_graphs=False)
            print(f"Note: acting without a CUDA graph: {_first_line(error)}")

    def _fall_back(self, why: str) -> None:
        assert self.execution.fallback
        print(f"Note: changing from {self.execution} to {self.execution.fallback}, since {why}.")
        self.execution, self._graph = self.execution.fallback, None

    def _micro_batches(self, columns: Columns) -> Iterator[Columns]:
        count = count_rows(columns)
        size = _whole_sequences(self.execution.micro_batch_size or count, columns)
        for start in range(0, count, size):
            yield select_rows(columns, slice(start, start + size))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def clip_gradients(model: nn.Module, most: float | None) -> Tensor:
    """Scale the gradients down to a global norm of `most`. Returns their norm before that."""
    return nn.utils.clip_grad_norm_(model.parameters(), most or torch.inf)


def averaged(statistics: list[dict[str, Tensor]]) -> dict[str, float]:
    """The mean of each statistic. This waits for the device, so call it once an update."""
    return {
        name: torch.stack([s[name] for s in statistics]).mean().item() for name in statistics[0]
    }
