"""A network's policy and value heads: the modules that its author marked, or else a guess."""

from typing import Any, NamedTuple, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)
_ROLE = "_procgen_kit_head"


def policy_head(module: M) -> M:
    """Mark `module` as the layers that only the logits use, and return it."""
    setattr(module, _ROLE, "policy")
    return module


def value_head(module: M) -> M:
    """Mark `module` as the layers that only the value uses, and return it."""
    setattr(module, _ROLE, "value")
    return module


class Heads(NamedTuple):
    policy: list[nn.Module]
    value: list[nn.Module]


def find_heads(model: nn.Module, num_actions: int) -> Heads:
    """Return the marked heads. For a role with no mark, guess from the linear layers' widths.

    The first call's answer is kept, so that layers added for an auxiliary loss are never heads.
    """
    if "_found_heads" not in vars(model):
        heads = Heads(*(_marked(model, role) for role in Heads._fields))
        vars(model)["_found_heads"] = heads if all(heads) else _guess(model, num_actions, heads)
    found: Heads = vars(model)["_found_heads"]
    return found


def _marked(model: nn.Module, role: str) -> list[nn.Module]:
    return [each for each in model.modules() if getattr(each, _ROLE, None) == role]


def _guess(model: nn.Module, num_actions: int, marked: Heads) -> Heads:
    taken = {layer for head in (*marked.policy, *marked.value) for layer in head.modules()}
    layers = [each for each in model.modules() if isinstance(each, nn.Linear) and each not in taken]
    heads = Heads(
        policy=marked.policy or [each for each in layers if each.out_features == num_actions],
        value=marked.value or [each for each in layers if each.out_features == 1],
    )
    if heads != marked:
        _note_if_unsure(model, heads)
    return heads


def _note_if_unsure(model: nn.Module, heads: Heads) -> None:
    """Watch the first forward pass. The guess is safe if both kinds of head share their inputs.

    The last layer of a deeper critic, or a gate that has one output, reads a tensor of its own.
    """
    inputs: dict[nn.Module, Any] = {}

    def record(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if layer not in inputs:
            inputs[layer] = arguments[0] if arguments else None
            return
        for hook in hooks:
            hook.remove()
        policy, value = ({id(inputs.get(each, each)) for each in role} for role in heads)
        if policy != value:
            names = {layer: name for name, layer in model.named_modules()}
            policy_names, value_names = (", ".join(map(names.__getitem__, each)) for each in heads)
            print(
                f"Note: the model does not mark both heads, and this guess may be wrong: policy "
                f"[{policy_names}], value [{value_names}]. Mark them with policy_head() and "
                "value_head(), as docs/models.md shows."
            )
        inputs.clear()

    hooks = [each.register_forward_pre_hook(record) for each in (*heads.policy, *heads.value)]
