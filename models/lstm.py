"""A network's memory."""

import torch
from torch import Tensor, nn


class LSTM(nn.Module):
    """Its state is one row of `state_size` numbers, and is zero at each episode's start."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, size)
        self.state_size = 2 * size

    def forward(self, x: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs [S × L, size], and the state that each sequence ends in.

        `x` is S sequences of L steps, one after another. `state` is [S, state_size].
        """
        x, starts = x.unflatten(0, (len(state), -1)), episode_starts.reshape(len(state), -1, 1)
        outputs = []
        for t in range(x.shape[1]):
            output, cell = self.cell(x[:, t], state.masked_fill(starts[:, t], 0).chunk(2, dim=1))
            state = torch.cat([output, cell], dim=1)
            outputs.append(output)
        return torch.stack(outputs, dim=1).flatten(0, 1), state
