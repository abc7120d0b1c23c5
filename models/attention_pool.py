"""Attention pooling: summarise a feature map by what a few learned queries find in it.

A mean dilutes one small sprite among all the positions, and forgets where the sprite is. Each
attention head instead picks out positions, and reports their features and their coordinates.
"""

import torch
from torch import Tensor, nn

from models.mirror_sharing import Partners, concatenate, share_linear

_COORDINATE_RANGE = 3.0  # Coordinates from -3 to 3 vary about as much as normalised features do.


class AttentionPool(nn.Module):
    """Maps a feature map [B, C, H, W], after its ReLU, to [B, heads × (C + 2)]."""

    coordinates: Tensor

    def __init__(self, channels: int, height: int, width: int, heads: int) -> None:
        super().__init__()
        self.queries = nn.Linear(channels, heads)
        self.position_logits = nn.Parameter(torch.zeros(heads, height * width))
        self.norm = nn.GroupNorm(heads, heads * channels)  # A layer norm for each head.
        grid = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width))
        self.register_buffer("coordinates", _COORDINATE_RANGE * grid, persistent=False)
        self.output_size = heads * (channels + 2)

    def share_mirrored_weights(self) -> Partners:
        """Pair the heads, and return the partners of the outputs."""
        heads, channels = self.queries.weight.shape
        share_linear(self.queries, Partners.reversed(channels), Partners.reversed(heads))
        swapped = torch.arange(2 * heads).reshape(heads, 2).flip(0).flatten()
        # Mirroring keeps a head's mean row, and negates its mean column.
        coordinates = Partners(swapped, torch.tensor([1.0, -1.0]).repeat(heads))
        return concatenate(Partners.reversed(heads * channels), coordinates)

    def forward(self, feature_map: Tensor) -> Tensor:
        """Return every head's normalised features, then every head's mean row and column."""
        features = feature_map.permute(0, 2, 3, 1).flatten(1, 2)  # [B, positions, C]
        # The features grow during training. Unscaled, they would saturate the softmax.
        scale = (features.mean(1).float().square().mean(1) + 1e-6).rsqrt()
        matches = self.queries(features).transpose(1, 2) * scale[:, None, None]
        weights = (matches + self.position_logits).softmax(2)  # [B, heads, positions]
        pooled = self.norm((weights @ features).flatten(1))
        return torch.cat([pooled, (weights @ self.coordinates).flatten(1)], dim=1)
