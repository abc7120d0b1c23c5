"""The baseline's network without its heads, in plain channels-last torch, for the torch peers."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Trunk(nn.Sequential):
    """Maps images [B, 3, 64, 64] with values in 0..1 to features [B, hidden_size]."""

    def __init__(self, recipe: SimpleNamespace) -> None:
        torch.set_num_threads(recipe.threads)
        torch.backends.cudnn.benchmark = True
        options, side, in_channels = recipe.model.custom_model_config, 64, 3
        layers: list[nn.Module] = []
        for width in options.channels:
            layers += [nn.Conv2d(in_channels, width, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [Residual(width), Residual(width)]
            side, in_channels = (side + 1) // 2, width
        dense = nn.Linear(side * side * in_channels, options.hidden_size)
        super().__init__(*layers, nn.ReLU(), nn.Flatten(), dense, nn.ReLU())
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous(memory_format=torch.channels_last))
