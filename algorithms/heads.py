"""Find the output heads and the trunk of any network, by the shapes of its layers."""

from torch import Tensor, nn


def heads(model: nn.Module, num_actions: int) -> list[nn.Linear]:
    """Return the linear layers with one output (value heads) or one per action (policy heads)."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    return [layer for layer in layers if layer.out_features in (1, num_actions)]


def trunk_matrices(model: nn.Module, num_actions: int) -> list[Tensor]:
    """Return the weights of every linear, convolutional and recurrent layer that is not a head."""
    kinds = (nn.Linear, nn.Conv2d, nn.RNNCellBase, nn.RNNBase)
    excluded = heads(model, num_actions)
    layers = (each for each in model.modules() if isinstance(each, kinds) and each not in excluded)
    return [w for layer in layers for w in layer.parameters(recurse=False) if w.dim() > 1]
