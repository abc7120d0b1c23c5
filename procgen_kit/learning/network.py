"""Run a policy's network: device transfers, memory layout, precision and micro-batches.

The policy defines the loss. This module only decides how the loss is computed efficiently.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import tree
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from evaluator.documents.errors import Failure
from procgen_kit.learning import objective, shapes
from procgen_kit.learning.columns import (
    Columns,
    Recurrence,
    count_rows,
    gather_rows,
    gather_rows_by_device,
    round_to_sequences,
    select_rows,
)
from procgen_kit.learning.execution.config import ExecutionConfig
from procgen_kit.learning.execution.executor import Executor, Forward, Outputs, first_line
from procgen_kit.learning.execution.gpu import CudaGraph, LossScaler, to_device
from procgen_kit.learning.execution.kernels.library import KernelError
from procgen_kit.learning.execution.self_check import preserve_state
from procgen_kit.notes import note

__all__ = ["Columns", "Network", "Outputs", "averaged", "clip_gradients", "gather_rows"]

Loss = Callable[[Columns], Mapping[str, Tensor]]


class Network:
    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        device: torch.device,
        execution: ExecutionConfig,
        recurrence: Recurrence | None = None,
    ) -> None:
        self.model, self.device, self.recurrence = model, device, recurrence
        self.on_progress: Callable[[float], None] = lambda fraction: None
        """Called after each micro-batch with the fraction of the update done. May raise to stop."""
        self._executor = Executor(model, forward, device, execution)
        self._rows_done, self._rows_total = 0.0, 1.0
        self._expecting = False
        self._scaler = LossScaler(model, device, enabled=execution.precision == "fp16")
        self._graph: tuple[ExecutionConfig, CudaGraph] | None = None
        self._losses_run: set[object] = set()
        self._square_terms_allowed: set[str] = set()
        self._first_extras: Columns | None = None  # Of a loss's first pass that has gradients.
        self._passes: list[Columns] | None = None
        """The inputs of each forward pass of the loss that `backward` is computing."""
        self._extras_checked = False

    @property
    def execution(self) -> ExecutionConfig:
        return self._executor.config

    @property
    def skipped_model_losses(self) -> bool:
        """Whether the model has losses of its own, but `backward`, which adds them, never ran."""
        auxiliary = objective.auxiliary_losses(objective.extra_outputs(self.model))
        own = bool(auxiliary) or objective.overrides(self.model, "custom_loss")
        return own and not self._losses_run

    def __call__(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Return logits [B, A] and values [B], as fp32 whatever precision the model ran in."""
        return self.outputs(columns)[:2]

    def outputs(self, columns: Columns) -> Outputs:
        """Return all that the model computes, including its named extra outputs."""
        if self._passes is None:
            # Only `backward` scales the loss. Any other gradient would underflow in fp16.
            unscaled = torch.is_grad_enabled() and self.execution.precision == "fp16"
            return (self._executor.run_plain if unscaled else self._executor.run)(columns)
        outputs = self._executor.run(columns)
        self._passes.append(columns)
        if self._first_extras is None and torch.is_grad_enabled():
            self._first_extras = outputs.extras
        return outputs

    def plain_logits(self, columns: Columns) -> Tensor:
        """Return logits from torch's own fp32 operations, which give the inputs a gradient too."""
        self.model.eval()
        if self.recurrence and "state" not in columns:
            size = count_rows(columns), self.recurrence.state_size
            columns = columns | {"state": torch.zeros(size, device=self.device)}
        return self._executor.run_plain(columns).logits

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
        if (graph := self._cuda_graph(columns)) and graph.accepts(columns):
            stacked = graph.replay(columns)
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
        A column that is on the CPU stays there, and selecting its rows does not wait for a GPU.
        """
        count = count_rows(batch)
        if not self._expecting:
            self._rows_done, self._rows_total = 0, count * epochs
        sequences = self._sequences(torch.arange(count))
        if self.recurrence:
            batch = batch | {"sequence_length": sequences.shape[1]}
        per_epoch = -(-count // round_to_sequences(size, batch))
        for epoch in range(epochs):
            if shuffle or epoch == 0:
                order = sequences[torch.randperm(len(sequences))]
                on_cpu = order.tensor_split(per_epoch)
                on_device = to_device(order, self.device).tensor_split(per_epoch)
            for cpu_rows, device_rows in zip(on_cpu, on_device, strict=True):
                yield gather_rows_by_device(batch, cpu_rows.flatten(), device_rows.flatten())

    def sequences(self, batch: Columns) -> Tensor:
        """Return a batch's row indices as [sequences, length]. Without recurrence, length is 1."""
        return self._sequences(torch.arange(count_rows(batch), device=self.device))

    def minibatches_of(self, batch: Columns, sequences: Tensor, size: int) -> Iterator[Columns]:
        """Shuffle some of a batch's `sequences`, and yield them in near-equal minibatches."""
        if self.recurrence:
            batch = batch | {"sequence_length": sequences.shape[1]}
        order = sequences[to_device(torch.randperm(len(sequences)), sequences.device)]
        for rows in order.tensor_split(-(-order.numel() // round_to_sequences(size, batch))):
            yield gather_rows(batch, rows.flatten())

    def _sequences(self, rows: Tensor) -> Tensor:
        return self.recurrence.sequences(rows) if self.recurrence else rows[:, None]

    @contextmanager
    def expecting(self, count: float) -> Iterator[None]:
        """Inside this block, report progress as the fraction of `count` rows processed so far."""
        self._rows_done, self._rows_total, self._expecting = 0, count, True
        try:
            yield
        finally:
            self._expecting = False

    def backward(
        self, loss: Loss, minibatch: Columns, model_losses: bool = True
    ) -> dict[str, Tensor]:
        """Set the gradients to those of the mean of `loss(minibatch)["total_loss"]`.

        `loss` returns named tensors with one value per row; this method returns their means.
        `loss` is called on micro-batches, so no row's value may depend on another row. A column
        named `loss_weights` weights the rows. `model_losses` adds the model's own losses.
        """

        def means(steps: Columns) -> objective.Scalars:
            return self._mean_terms(loss, steps, model_losses)

        function = getattr(loss, "func", loss)  # A closure or a partial is new at each call.
        identity = getattr(function, "__code__", type(function))
        first = identity not in self._losses_run
        self._losses_run.add(identity)
        self.model.train()
        if first:
            self._executor.check_loss(means, next(self._micro_batches(minibatch)))
        try:
            return self._accumulate_gradients(means, minibatch)
        except Exception as error:
            if not (first or isinstance(error, KernelError)) or not self._executor.recover(error):
                raise
        return self._accumulate_gradients(means, minibatch)

    def _accumulate_gradients(
        self, mean_terms: Callable[[Columns], objective.Scalars], minibatch: Columns
    ) -> dict[str, Tensor]:
        self.model.zero_grad()
        count = count_rows(minibatch)
        means: dict[str, Tensor] = {}
        for micro_batch in self._micro_batches(minibatch):
            share = count_rows(micro_batch) / count
            terms = mean_terms(micro_batch)
            if share < 1:
                terms = {name: term * share for name, term in terms.items()}
            self._scaler.scale(terms["total_loss"]).backward()
            for name, term in terms.items():
                means[name] = means[name] + term.detach() if name in means else term.detach()
            self._report_progress(count_rows(micro_batch))
        if self.execution.cpu_kernels and means["total_loss"].isnan():
            raise KernelError("the loss is NaN")  # As it is if a placeholder was read too early.
        self._scaler.unscale_gradients()
        return means

    def _mean_terms(self, loss: Loss, steps: Columns, model_losses: bool) -> objective.Scalars:
        self._first_extras, self._passes = None, []
        try:
            terms = loss(steps)
            means = objective.mean_terms(terms, steps.get("loss_weights"))
            loss_ran_again = self._refuse_broadcast_terms(loss, steps, terms)
            if loss_ran_again:  # The model now holds the outputs of fewer rows, so start again.
                return self._mean_terms(loss, steps, model_losses)
            return self._with_model_losses(means, steps) if model_losses else means
        finally:
            self._passes = None

    def _with_model_losses(self, means: objective.Scalars, steps: Columns) -> objective.Scalars:
        extras = self._first_extras
        if extras is None:  # The loss called the model directly.
            extras = objective.extra_outputs(self.model)
        terms = objective.auxiliary_losses(extras)
        auxiliary = objective.row_means(terms, steps.get("loss_weights"))
        means = objective.with_auxiliary_losses(means, auxiliary)
        if objective.overrides(self.model, "custom_loss"):
            means = self._with_custom_loss(means, steps)
        elif not self._extras_checked:  # `custom_loss` could train any of them.
            self._extras_checked = True
            objective.refuse_untrained_losses(extras, means["total_loss"])
        return means | objective.as_scalars(objective.model_metrics(self.model), self.device)

    def _with_custom_loss(self, means: objective.Scalars, steps: Columns) -> objective.Scalars:
        """The hook takes a plain mean over the model's latest pass, so give it one that suits."""
        weight: Tensor | float = 1.0
        if "loss_weights" in steps:
            weight = steps["loss_weights"].mean()
            steps = objective.resampled_by_weight(steps)
        passes = self._passes or [{}]  # The loss may have called the model directly.
        if "loss_weights" in steps or len(passes) > 1 or "action_map" in passes[0]:
            self.outputs(steps)
        return objective.with_custom_loss(means, self.model, steps, weight)

    def _refuse_broadcast_terms(
        self, loss: Loss, steps: Columns, terms: Mapping[str, Tensor]
    ) -> bool:
        """Refuse a [B, B] term. Return whether `loss` had to be called again to be sure of it."""
        rows = count_rows(steps)
        square = {name for name, term in terms.items() if term.shape == (rows, rows)}
        fewer = round_to_sequences(rows // 2, steps)
        if square <= self._square_terms_allowed or not 1 < fewer < rows:
            return False
        with preserve_state(self.model):  # A [B, K] term is square too, if K happens to equal B.
            again = loss(select_rows(steps, slice(fewer)))
        for name in sorted(square):
            if again[name].shape == (fewer, fewer):
                raise Failure(
                    f"the loss term {name!r} is [B, B], not one value per row. {shapes.FIX}"
                )
        self._square_terms_allowed |= square
        return True

    def _report_progress(self, count: float) -> None:
        self._rows_done += count
        self.on_progress(min(1.0, self._rows_done / self._rows_total))

    def _stacked_outputs(self, columns: Columns) -> Tensor:
        """Return all outputs as the columns of one tensor, so that one transfer fetches them."""
        outputs = map(self._executor.run, self._micro_batches(columns))
        return torch.cat([torch.column_stack(each.for_acting) for each in outputs])

    def _cuda_graph(self, columns: Columns) -> CudaGraph | None:
        """Return the acting graph, captured for the first input shape. Others run without it."""
        if not self.execution.cuda_graphs or is_in_torch_dispatch_mode():
            return None
        if not self._graph or self._graph[0] != self.execution:
            try:
                graph = CudaGraph(self._stacked_outputs, columns)
            except RuntimeError as error:
                self._executor.config = replace(self.execution, cuda_graphs=False)
                note(f"acting without a CUDA graph: {first_line(error)}")
                return None
            self._graph = self.execution, graph
        return self._graph[1]

    def _micro_batches(self, columns: Columns) -> Iterator[Columns]:
        count = count_rows(columns)
        size = round_to_sequences(self.execution.micro_batch_size or count, columns)
        for start in range(0, count, size):
            yield (
                select_rows(columns, slice(start, start + size)) if size < count else dict(columns)
            )


def clip_gradients(model: nn.Module, most: float | None) -> Tensor:
    """Clip the gradients to a maximum global norm of `most`. Returns the norm before clipping."""
    return nn.utils.clip_grad_norm_(model.parameters(), most or torch.inf)


def averaged(statistics: list[dict[str, Tensor]]) -> dict[str, float]:
    """Return each statistic's mean. This synchronises with the GPU, so call it once per update."""
    names = statistics[0] if statistics else ()
    return {name: torch.stack([s[name] for s in statistics]).mean().item() for name in names}
