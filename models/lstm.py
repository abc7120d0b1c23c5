"""An LSTM layer that resets its state at the start of each episode."""

import torch
from torch import Tensor, nn


class LSTM(nn.Module):
    """The state is one vector of `state_size` floats: the hidden state, then the cell state."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, size)
        self.state_size = 2 * size

    def forward(self, x: Tensor, state: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, shaped [S × L, size], and the final state of each sequence.

        `x` holds S sequences of L steps each, concatenated. `state` is [S, state_size].
        """
        x, starts = x.unflatten(0, (len(state), -1)), episode_starts.reshape(len(state), -1, 1)
        outputs = []
        for t in range(x.shape[1]):
            output, cell = self.cell(x[:, t], state.masked_fill(starts[:, t], 0).chunk(2, dim=1))
            state = torch.cat([output, cell], dim=1)
            outputs.append(output)
        return torch.stack(outputs, dim=1).flatten(0, 1), state
