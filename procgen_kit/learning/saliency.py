"""Saliency maps: how strongly each pixel affects a policy's choice (Simonyan et al., 2014)."""

from typing import Any

import numpy as np
import torch
import tree
from numpy.typing import NDArray

from evaluator.documents.errors import InputError
from procgen_kit.learning.columns import Columns
from procgen_kit.learning.network import Network

_BLUR_PIXELS = 1.0
_HIGHLIGHT = np.array([255, 60, 0], np.float32)


def saliency(policy: Any, inputs: Columns) -> NDArray[np.float32]:
    """Return [N, height, width] maps, each scaled to a maximum of 1.

    A pixel's saliency is the absolute gradient of the likeliest action's logit, less the mean
    logit, summed over the pixel's channels and any stacked frames.
    """
    network = getattr(policy, "acting_network", None)
    if not isinstance(network, Network):
        raise InputError("saliency is drawn only for a torch model.")
    columns = network.load(inputs)
    columns["obs"] = tree.map_structure(_as_differentiable_image, columns["obs"])
    images = [part for part in tree.flatten(columns["obs"]) if part.requires_grad]
    if len({image.shape[-3:-1] for image in images}) != 1:
        raise InputError("saliency needs observations with [height, width, channels] images.")
    with torch.enable_grad():
        logits = network.plain_logits(columns)
        allowed = logits.isfinite()  # A masked action's logit is -inf.
        mean = logits.where(allowed, 0).sum(1) / allowed.sum(1)
        preference = (logits.amax(1) - mean).sum()
        gradients = torch.autograd.grad(preference, images, materialize_grads=True)
    by_pixel = [each.abs().movedim((-3, -2), (1, 2)).flatten(3).sum(3) for each in gradients]
    maps = torch.stack(by_pixel).sum(0)
    return (maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-30)).cpu().numpy()


def _as_differentiable_image(part: torch.Tensor) -> torch.Tensor:
    return part.to(torch.float32, copy=True).requires_grad_() if part.dim() >= 4 else part


def with_saliency_beside(image: NDArray[np.uint8], salience: NDArray[Any]) -> NDArray[np.uint8]:
    """Return `image` beside a dark grey copy on which the salient pixels are orange."""
    from PIL import Image
    from scipy.ndimage import gaussian_filter

    blurred = gaussian_filter(salience, _BLUR_PIXELS)
    scaled = Image.fromarray(blurred / max(blurred.max(), 1e-30))
    weights = np.asarray(scaled.resize(image.shape[1::-1], Image.Resampling.BILINEAR))[..., None]
    grey = 0.5 * np.asarray(Image.fromarray(image).convert("L"), np.float32)[..., None]
    overlay = grey + weights * (_HIGHLIGHT - grey)
    return np.concatenate([image, overlay.astype(np.uint8)], axis=1)
