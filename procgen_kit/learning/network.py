"""How a network is run: transfers, memory layout, precision and micro-batches.

A policy says what its loss is; this piece says nothing of the maths, and changes none of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import tree
from torch import Tensor, nn

from procgen_kit.learning.hardware import Tuning

Columns = dict[str, Any]
"""Tensors by name, all with one row a step. `Dict` observations are nested."""
Forward = Callable[[Columns], tuple[Tensor, Tensor]]
Loss = Callable[[Columns], Mapping[str, Tensor]]


def rows(columns: Any, index: Any) -> Any:
    """The same rows of every array in a nested structure."""
    return tree.map_structure(lambda column: column[index], columns)


def count_rows(columns: Any) -> int:
    return len(tree.flatten(columns)[0])


class Network:
    def __init__(
        self, model: nn.Module, forward: Forward, device: torch.device, tuning: Tuning
    ) -> None:
        self.model, self.device, self.tuning = model, device, tuning
        self.on_progress: Callable[[float], None] = lambda fraction: None
        """Told, after each micro-batch, how much of the update is done. It may raise to stop it."""
        self._forward = forward
        self._rows_done, self._rows_due = 0, 1
        if tuning.channels_last:
            for weight in model.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def __call__(self, columns: Columns) -> tuple[Tensor, Tensor]:
        """Logits [B, A] and values [B], in fp32 whatever the precision inside."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.tuning.bf16):
            logits, values = self._forward(columns)
        return logits.float(), values.float()

    def load(self, arrays: Mapping[str, Any]) -> Columns:
        """NumPy arrays as tensors on the device, of the same types. No copy is made on a CPU."""
        return {
            name: tree.map_structure(
                lambda array: torch.as_tensor(array, device=self.device), column
            )
            for name, column in arrays.items()
        }

    @torch.no_grad()
    def act(self, arrays: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """Logits and values on the CPU, with the model in evaluation mode."""
        if self.model.training:
            self.model.eval()
        logits, values = zip(*map(self, self._micro_batches(self.load(arrays))), strict=True)
        return torch.cat(logits).cpu(), torch.cat(values).cpu()

    def minibatches(
        self, batch: Columns, size: int, epochs: int, shuffle: bool = True
    ) -> Iterator[Columns]:
        """Every row once an epoch, in minibatches of `size`, or evenly just under it."""
        count = count_rows(batch)
        self._rows_done, self._rows_due = 0, count * epochs
        order = torch.arange(count, device=self.device)
        for epoch in range(epochs):
            if shuffle or epoch == 0:
                order = torch.randperm(count, device=self.device)
            for index in order.tensor_split(-(-count // size)):
                yield rows(batch, index)

    def backward(self, loss: Loss, minibatch: Columns) -> dict[str, Tensor]:
        """Set the gradients to those of the mean of `loss(minibatch)["total_loss"]`.

        `loss` gives named tensors of one value a row; their means over the minibatch come back.
        It is called on pieces of the minibatch, so no row's value may depend on another row.
        """
        self.model.train()
        self.model.zero_grad()
        count = count_rows(minibatch)
        means: dict[str, Any] = defaultdict(float)
        for piece in self._micro_batches(minibatch):
            share = count_rows(piece) / count
            terms = loss(piece)
            (terms["total_loss"].mean() * share).backward()
            for name, term in terms.items():
                means[name] += term.detach().float().mean() * share
            self._rows_done += count_rows(piece)
            self.on_progress(min(1.0, self._rows_done / self._rows_due))
        return dict(means)

    def _micro_batches(self, columns: Columns) -> Iterator[Columns]:
        count = count_rows(columns)
        size = self.tuning.micro_batch_size or count
        for start in range(0, count, size):
            yield rows(columns, slice(start, start + size))


def clip_gradients(model: nn.Module, most: float | None) -> Tensor:
    """Scale the gradients down to a global norm of `most`. Returns their norm before that."""
    return nn.utils.clip_grad_norm_(model.parameters(), most or torch.inf)


def averaged(statistics: list[dict[str, Tensor]]) -> dict[str, float]:
    """The mean of each statistic. This waits for the device, so call it once an update."""
    return {
        name: torch.stack([s[name] for s in statistics]).mean().item() for name in statistics[0]
    }
