"""A network's policy and value heads: the modules that its author marked, or else a guess."""

from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from evaluator.documents.errors import Failure
from procgen_kit.notes import note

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


def auxiliary_head(module: M) -> M:
    """Mark `module` as layers that only an auxiliary loss uses, and return it."""
    setattr(module, _ROLE, "auxiliary")
    return module


class Heads(NamedTuple):
    policy: list[nn.Module]
    value: list[nn.Module]


def find_heads(model: nn.Module, num_actions: int, refuse_doubt: bool = False) -> Heads:
    """Return the marked heads. For a role with no mark, guess from the linear layers' widths.

    A doubtful guess gets a note or, with `refuse_doubt`, stops training. The first call's answer
    is kept, so that layers added later are never heads.
    """
    if "_found_heads" not in vars(model):
        marked = Heads(*(_marked(model, role) for role in Heads._fields))
        heads = _guess(model, num_actions, marked)
        vars(model)["_found_heads"] = heads, _GuessCheck(model, heads) if heads != marked else None
    found, check = vars(model)["_found_heads"]
    if check:
        check.refuse |= refuse_doubt
    return Heads(*found)


def linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [each for each in module.modules() if isinstance(each, nn.Linear)]


def trunk_matrices(model: nn.Module, num_actions: int) -> list[Tensor]:
    """Return the weights of the linear, convolutional and recurrent layers that are no head's end.

    Adam suits the last layer of the policy and value heads, and every auxiliary head, better.
    """
    policy, value = find_heads(model, num_actions)
    excluded: list[nn.Module] = [x for head in policy + value for x in linear_layers(head)[-1:]]
    excluded += [layer for head in _marked(model, "auxiliary") for layer in head.modules()]
    kinds = (nn.Linear, nn.Conv2d, nn.RNNCellBase, nn.RNNBase)
    trunk = (each for each in model.modules() if isinstance(each, kinds) and each not in excluded)
    return [w for layer in trunk for w in layer.parameters(recurse=False) if w.dim() > 1]


def _marked(model: nn.Module, role: str) -> list[nn.Module]:
    return [each for each in model.modules() if getattr(each, _ROLE, None) == role]


def _guess(model: nn.Module, num_actions: int, marked: Heads) -> Heads:
    taken = {layer for head in (*marked.policy, *marked.value) for layer in head.modules()}
    layers = [each for each in linear_layers(model) if each not in taken]
    return Heads(
        policy=marked.policy or [each for each in layers if each.out_features == num_actions],
        value=marked.value or [each for each in layers if each.out_features == 1],
    )


class _GuessCheck:
    """Watches the first learning pass. A guess is safe if both kinds of head share their inputs.

    The last layer of a deeper critic, or a gate that has one output, reads a tensor of its own.
    """

    def __init__(self, model: nn.Module, heads: Heads) -> None:
        self.refuse = False
        self._model, self._heads = model, heads
        self._inputs: dict[nn.Module, Any] = {}
        layers = (*heads.policy, *heads.value)
        self._hooks = [each.register_forward_pre_hook(self._record) for each in layers]

    def _record(self, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not layer.training:
            return
        if layer not in self._inputs:
            self._inputs[layer] = arguments[0] if arguments else None
            return
        for hook in self._hooks:
            hook.remove()
        policy, value = ({id(self._inputs.get(x, x)) for x in role} for role in self._heads)
        self._inputs.clear()
        if policy != value:
            self._report()

    def _report(self) -> None:
        names = {layer: name for name, layer in self._model.named_modules()}
        policy, value = (", ".join(map(names.__getitem__, each)) for each in self._heads)
        doubt = (
            f"the model does not mark both heads, and this guess may be wrong: policy [{policy}], "
            f"value [{value}]. Mark them with policy_head() and value_head(), as docs/models.md "
            "shows."
        )
        if self.refuse:
            raise Failure(doubt)
        note(doubt)
