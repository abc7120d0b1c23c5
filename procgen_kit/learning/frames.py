"""Convert frames to a network's input, in one call that the CPU kernels can fuse."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def normalise_frames(
    frames: Tensor, scale: float | Tensor = 1 / 255, centre: bool = False
) -> Tensor:
    """Return `frames` [B, H, W, C] times `scale`, as a channels-last float image [B, C, H, W].

    `scale` is one number, or a tensor [C] with one for each channel. With `centre`, each channel of
    each frame first has its own mean subtracted.
    """
    if has_torch_function_unary(frames):  # Lets the kernels' recorder see this as one operation.
        return handle_torch_function(normalise_frames, (frames,), frames, scale, centre)
    image = frames.permute(0, 3, 1, 2).float()
    if centre:
        image = image - image.mean((2, 3), keepdim=True)
    return image * (scale.reshape(-1, 1, 1) if isinstance(scale, Tensor) else scale)
