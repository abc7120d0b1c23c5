"""Tell any network's heads from its trunk."""

from torch import Tensor, nn


def heads(model: nn.Module, num_actions: int) -> list[nn.Linear]:
    """The dense layers with one output, for the value, or with one for each action."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return [layer for layer in layers if layer.out_features in (1, num_actions)]


def trunk_matrices(model: nn.Module, num_actions: int) -> list[Tensor]:
    """The weights of all the other dense, convolutional and recurrent layers."""
    kinds, left_out = (nn.Linear, nn.Conv2d, nn.RNNCellBase, nn.RNNBase), heads(model, num_actions)
    layers = (each for each in model.modules() if isinstance(each, kinds) and each not in left_out)
    return [w for layer in layers for w in layer.parameters(recurse=False) if w.dim() > 1]
