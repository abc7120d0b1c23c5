"""The IMPALA network (Espeholt et al., 2018). The defaults are the Procgen baseline's."""

import math
from typing import Annotated, Any, Literal, Self

import torch
from gymnasium import Space
from pydantic import Field, PositiveInt, model_validator
from ray.rllib.models import ModelCatalog
from torch import Tensor, nn
from torch.nn import functional

from models.conventions import Padding
from models.image_network import HeadOptions, ImageNetwork
from models.inputs import Inputs
from procgen_kit.experiment.options import takes
from procgen_kit.experiment.settings import AnyCase
from procgen_kit.rllib.policy import ActorCritic


class ImpalaOptions(HeadOptions):
    channels: tuple[PositiveInt, ...] = Field(default=(16, 32, 32), min_length=1)  # Per stage.
    blocks: int | tuple[int, ...] = 2  # Residual blocks in each stage.
    norm: Annotated[Literal["batch", "group", "layer"] | None, AnyCase] = None  # In each block.
    fixup: bool = False  # Initialise blocks as the identity, so deep networks need no norm layers.
    padding: Padding = "same"  # How the max-pool layers pad their input.

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if min(self.blocks_per_stage, default=0) < 0:
            raise ValueError("blocks cannot be negative. Use 0 for a stage with no residual block.")
        if len(self.blocks_per_stage) != len(self.channels):
            raise ValueError(
                f"channels has {len(self.channels)} stages, so give blocks as one number or as a "
                f"list of {len(self.channels)}."
            )
        return self

    @property
    def blocks_per_stage(self) -> tuple[int, ...]:
        return (
            self.blocks if isinstance(self.blocks, tuple) else (self.blocks,) * len(self.channels)
        )


def norm_layer(kind: str | None, channels: int) -> nn.Module:
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    if kind:
        return nn.GroupNorm(math.gcd(channels, 8) if kind == "group" else 1, channels)
    return nn.Identity()


class Residual(nn.Module):
    def __init__(self, channels: int, norm: str | None) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.first_norm, self.second_norm = norm_layer(norm, channels), norm_layer(norm, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.second_norm(self.first(self.first_norm(x).relu())).relu_())


class Stage(nn.Module):
    """A convolution, a max-pool that halves the height and width, and residual blocks."""

    def __init__(
        self, channels_in: int, channels: int, options: ImpalaOptions, blocks: int
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels_in, channels, 3, padding=1)
        self.padding = options.padding
        self.blocks = nn.Sequential(*(Residual(channels, options.norm) for _ in range(blocks)))

    def forward(self, x: Tensor) -> Tensor:
        if self.padding == "symmetric":
            return self.blocks(functional.max_pool2d(self.conv(x), 3, 2, padding=1))
        # TensorFlow's "same" padding: an even-sized axis is padded at the bottom or right only.
        padding = (x.shape[2] % 2, x.shape[3] % 2)
        return self.blocks(functional.max_pool2d(self.conv(x), 3, 2, padding, ceil_mode=True))


class Impala(ImageNetwork):
    def __init__(self, space: Space[Any], num_actions: int, options: ImpalaOptions) -> None:
        inputs = Inputs(space)
        channels_in = inputs.image_shape[0], *options.channels[:-1]
        sizes = zip(channels_in, options.channels, options.blocks_per_stage, strict=True)
        stages = nn.Sequential(*(Stage(before, after, options, n) for before, after, n in sizes))
        super().__init__(inputs, stages, num_actions, options)
        if options.fixup:
            fix_up([each for each in stages.modules() if isinstance(each, Residual)])


@torch.no_grad()
def fix_up(blocks: list[Residual]) -> None:
    """Apply Fixup initialisation (Zhang et al., 2019), without its extra scalar parameters."""
    for block in blocks:
        block.first.weight /= math.sqrt(len(blocks))
        block.second.weight.zero_()


@takes(ImpalaOptions)
class ImpalaCNN(ActorCritic):
    def build(self, observation_space: Space[Any], num_actions: int, **options: Any) -> nn.Module:
        return Impala(observation_space, num_actions, ImpalaOptions(**options))


ModelCatalog.register_custom_model("impala_cnn_torch", ImpalaCNN)
