"""The parts that the included networks share: everything before and after their convolutions."""

from typing import Any

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn
from torch.nn import functional

from models.attention_pool import AttentionPool
from models.conventions import Conventions, is_policy
from models.inputs import Inputs
from models.lstm import LSTM
from models.mirror_sharing import (
    MOVES,
    Partners,
    action_partners,
    concatenate,
    share_convolutions,
    share_linear,
)
from procgen_kit.learning.heads import policy_head, value_head


class HeadOptions(Conventions):
    # Subtract each input channel's mean, then scale by this. A list has a gain for each channel.
    centre_gain: float | tuple[float, ...] | None = None
    average_pool: PositiveInt | None = None  # Average-pool the last feature map to N × N.
    feature_norm: bool = False  # Apply layer norm to the flattened convolutional features.
    attention_heads: PositiveInt | None = None  # Also attention-pool the last feature map.
    hidden_size: PositiveInt = 256  # The width of the dense layer that both heads share.
    dropout: float = Field(default=0.0, ge=0, lt=1)  # Dropout rate after the dense layer.
    previous_action: bool = False  # Also feed the one-hot previous action to the dense layer.
    zero_value_head: bool = True  # Start with a value of exactly 0 for every observation.
    lstm_size: PositiveInt | None = None  # Add an LSTM. The heads read it and the dense layer.
    mirror_sharing: bool = False  # Share weights between the left and the right of the image.

    @field_validator("centre_gain")
    @classmethod
    def _check_gains(cls, gains: Any) -> Any:
        listed = gains if isinstance(gains, tuple) else (gains,)
        if gains is not None and min(listed, default=0) <= 0:
            raise ValueError("give a gain above 0, or a list with one for each input channel.")
        return gains


class ImageNetwork(nn.Module):
    """Applies `stages`, a ReLU, a dense layer and an optional LSTM, then policy and value heads."""

    centre_gain: float | Tensor | None

    def __init__(
        self, inputs: Inputs, stages: nn.Module, num_actions: int, options: HeadOptions
    ) -> None:
        super().__init__()
        self.inputs, self.stages, self.options = inputs, stages, options
        if isinstance(options.centre_gain, tuple):
            gains = gain_per_channel(options.centre_gain, inputs.image_shape[0])
            self.register_buffer("centre_gain", gains, persistent=False)
        else:
            self.centre_gain = options.centre_gain
        with torch.no_grad():
            feature_map = self.eval().stages(torch.zeros(1, *inputs.image_shape))
            size = self.flattened(feature_map).shape[1]
        self.feature_norm = nn.LayerNorm(size) if options.feature_norm else nn.Identity()
        self.attention = None
        if options.attention_heads:
            _, channels, height, width = feature_map.shape
            self.attention = AttentionPool(channels, height, width, options.attention_heads)
            size += self.attention.output_size
        size += inputs.vector_size + (num_actions if options.previous_action else 0)
        self.hidden = nn.Linear(size, options.hidden_size)
        self.lstm = LSTM(options.hidden_size, options.lstm_size) if options.lstm_size else None
        self.state_size = self.lstm.state_size if self.lstm else 0
        size = options.hidden_size + (options.lstm_size or 0)
        self.policy_head = policy_head(nn.Linear(size, num_actions))
        self.value_head = value_head(nn.Linear(size, 1))

        for layer in self.train().modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                initialise(layer, options)
        if is_policy(num_actions):
            nn.init.orthogonal_(self.policy_head.weight, gain=0.01)  # A near-uniform policy.
        if options.zero_value_head:
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        if options.mirror_sharing:
            self.share_mirrored_weights(feature_map.shape[1:])

    def share_mirrored_weights(self, map_shape: torch.Size) -> None:
        """Tell each layer which of its inputs and outputs swap when the frame is mirrored."""
        options, actions = self.options, self.policy_head.out_features
        share_convolutions(self.stages)
        inputs = [self.flattened_partners(map_shape), Partners.unshared(self.inputs.vector_size)]
        if self.attention:
            inputs.append(self.attention.share_mirrored_weights())
        if options.previous_action:
            inputs.append(Partners.unshared(actions))
        hidden = Partners.reversed(options.hidden_size)
        share_linear(self.hidden, concatenate(*inputs), hidden)

        features = concatenate(hidden, Partners.unshared(options.lstm_size or 0))
        share_linear(self.value_head, features, Partners.reversed(1))
        if actions >= MOVES and is_policy(actions):
            share_linear(self.policy_head, features, action_partners(actions))

    def flattened_partners(self, map_shape: torch.Size) -> Partners:
        """Number a pooled feature map's cells, and see where `flattened` puts each partner."""
        channels, height, width = map_shape
        if self.options.average_pool:
            height = width = self.options.average_pool
        cells = torch.arange(channels * height * width).double().reshape(1, channels, height, width)
        position_of_cell = self.flattened(cells)[0].argsort()
        partner_cells = self.flattened(cells.flip(1, 3))[0].long()
        return Partners.of(position_of_cell[partner_cells])

    def flattened(self, x: Tensor) -> Tensor:
        if self.options.average_pool == 1:  # Unlike the pool's, this gradient stays channels-last.
            return x.permute(0, 2, 3, 1).mean((1, 2))
        if self.options.average_pool:
            x = functional.adaptive_avg_pool2d(x, self.options.average_pool)
        return (x.permute(0, 2, 3, 1) if self.options.flatten == "channels_last" else x).flatten(1)

    def forward(
        self,
        observations: Any,
        prev_actions: Any = None,
        episode_starts: Any = None,
        state: Any = None,
    ) -> tuple[Tensor, ...]:
        """Return logits [B, A], values [B] and, if there is an LSTM, its next state."""
        x, vectors = self.inputs(observations, self.centre_gain)
        # The CPU kernels need not store a tensor that no variable holds, so `x` is reused.
        x = self.stages(x).relu()
        features = self.feature_norm(self.flattened(x))
        if self.attention:
            vectors.append(self.attention(x))
        if self.options.previous_action:
            vectors.append(functional.one_hot(prev_actions.long(), self.policy_head.out_features))
        x = self.hidden(torch.cat([features, *vectors], dim=1)).relu()
        x = functional.dropout(x, self.options.dropout, self.training)
        if not self.lstm:
            return self.policy_head(x), self.value_head(x)[:, 0]
        lstm_output, state = self.lstm(x, state, episode_starts)
        x = torch.cat([x, lstm_output], dim=1)
        return self.policy_head(x), self.value_head(x)[:, 0], state


def gain_per_channel(gains: tuple[float, ...], channels: int) -> Tensor:
    if len(gains) != channels:
        raise ValueError(
            f"centre_gain lists {len(gains)} gains, but the wrappers give an image of {channels} "
            f"channels. Give centre_gain as one number or as a list of {channels}."
        )
    return torch.tensor(gains)


@torch.no_grad()
def initialise(layer: Any, options: Conventions) -> None:
    fan_in, fan_out = layer.weight[0].numel(), layer.weight[:, 0].numel()
    if options.initializer == "orthogonal":
        nn.init.orthogonal_(layer.weight, gain=2**0.5)
    else:
        layer.weight.uniform_(-1, 1).mul_(options.weight_bound(fan_in, fan_out))
    layer.bias.uniform_(-1, 1).mul_(options.bias_bound(fan_in))
