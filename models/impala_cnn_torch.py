"""The IMPALA network (Espeholt et al., 2018) as the Procgen baseline has it, detail for detail."""

from typing import Any

from gymnasium.spaces import Box
from pydantic import Field, PositiveInt
from ray.rllib.models import ModelCatalog
from torch import Tensor, nn
from torch.nn import functional

from procgen_kit.experiment.options import Options, takes
from procgen_kit.rllib.policy import ActorCritic


class ImpalaOptions(Options):
    channels: tuple[PositiveInt, ...] = Field((16, 32, 32), min_length=1)  # One for each stage.
    hidden_size: PositiveInt = 256  # The dense layer that both heads share.


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class Stage(nn.Module):
    """A convolution, a max-pool that halves the picture, and two residual blocks."""

    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels_in, channels, 3, padding=1)
        self.blocks = nn.Sequential(Residual(channels), Residual(channels))

    def forward(self, x: Tensor) -> Tensor:
        # TensorFlow's "same" padding: an even side is padded at the bottom or right only.
        padding = (x.shape[2] % 2, x.shape[3] % 2)
        return self.blocks(functional.max_pool2d(self.conv(x), 3, 2, padding, ceil_mode=True))


class Impala(nn.Module):
    def __init__(self, shape: tuple[int, ...], num_actions: int, options: ImpalaOptions) -> None:
        super().__init__()
        height, width, channels_in = shape
        self.stages = nn.Sequential()
        for channels in options.channels:
            self.stages.append(Stage(channels_in, channels))
            height, width, channels_in = (height + 1) // 2, (width + 1) // 2, channels
        self.hidden = nn.Linear(height * width * channels_in, options.hidden_size)
        self.policy_head = nn.Linear(options.hidden_size, num_actions)
        self.value_head = nn.Linear(options.hidden_size, 1)

        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_uniform_(parameter)  # Glorot's, TensorFlow's default.
        nn.init.orthogonal_(self.policy_head.weight, gain=0.01)  # Start with no preference.

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, A] and values [B], from frames [B, H, W, C] in 0..255."""
        # Neither permute copies anything: in memory, the channels stay last throughout.
        x = self.stages(frames.permute(0, 3, 1, 2).float() / 255)
        x = self.hidden(x.relu().permute(0, 2, 3, 1).flatten(1)).relu()
        return self.policy_head(x), self.value_head(x)[:, 0]


@takes(ImpalaOptions)
class ImpalaCNN(ActorCritic):
    def build(self, observation_space: Box, num_actions: int, **options: Any) -> nn.Module:
        if len(observation_space.shape or ()) != 3:
            raise ValueError(
                f"this model takes one [height, width, channels] picture, not {observation_space}. "
                "Join stacked frames along their channels, or use a model of your own."
            )
        return Impala(observation_space.shape, num_actions, ImpalaOptions(**options))


ModelCatalog.register_custom_model("impala_cnn_torch", ImpalaCNN)
