"""Several policies that play as one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from procgen_kit.learning.network import Columns
from procgen_kit.sampling.sampler import Act


class Ensemble:
    """It acts by the mean of its members' probabilities. Each recurrent one keeps its own state."""

    def __init__(self, members: Sequence[Act]) -> None:
        self._members = members
        self._state_sizes = [0] * len(members)

    def __call__(self, inputs: Columns) -> tuple[Tensor, ...]:
        shared = {name: column for name, column in inputs.items() if name != "state"}
        outputs, start = [], 0
        for act, size in zip(self._members, self._state_sizes, strict=True):
            own = {"state": inputs["state"][:, start : start + size]} if size else {}
            outputs.append(act(shared | own))
            start += size
        self._state_sizes = [each[2].shape[1] if len(each) > 2 else 0 for each in outputs]
        logits = torch.stack([each[0].log_softmax(-1) for each in outputs]).logsumexp(0)
        values = torch.stack([each[1] for each in outputs]).mean(0)
        states = [each[2] for each in outputs if len(each) > 2]
        return (logits, values, torch.cat(states, dim=1)) if states else (logits, values)
