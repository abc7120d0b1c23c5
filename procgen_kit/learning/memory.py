"""How a batch is cut into sequences for a recurrent model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Memory:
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
