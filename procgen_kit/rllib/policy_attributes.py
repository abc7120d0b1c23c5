"""Save what training changes in a policy and its model, outside their `state_dict`."""

from typing import Any

import torch
from torch import nn

from procgen_kit.plugins.attributes import Attributes, AttributeSaver, restore_attributes
from procgen_kit.plugins.source import is_from_library
from procgen_kit.rllib.policy import BatchedPolicy

POLICY_KEYS = ("model", "optimizers", "copies")
"""The keys of `BatchedPolicy.state_dict()`."""
_SET_BY_KIT = ("now", "exploring", "config", "view_requirements", "global_timestep")

PolicyAttributes = dict[str, Attributes]
"""The policy's own attributes under `policy`, and a module's under its name after `model`."""


class PolicySaver:
    def __init__(self, policy: Any) -> None:
        """Call this before any state is loaded into `policy`."""
        self._savers: dict[str, AttributeSaver] = {}
        model = policy.model
        if not isinstance(model, nn.Module):
            return
        by_kit = [*model.modules(), *model.parameters(), *model.buffers(), *policy._optimizers]
        if isinstance(policy, BatchedPolicy):
            ignored = [*_SET_BY_KIT, *policy.rllib_attributes]
            stand_ins: dict[str, Any] = {"_optimizers": [], "_copies": []}
            self._savers["policy"] = AttributeSaver(policy, by_kit, ignored, stand_ins)
        self._module_names = {}
        for name, module in _own_modules(model).items():
            # Whatever a forward pass adds, or puts in place of None, is an activation.
            kept = {k for k, v in vars(module).items() if isinstance(v, int | float | torch.Tensor)}
            self._module_names[name] = kept - {"training"}
            self._savers[name] = AttributeSaver(module, by_kit, vars(module).keys() - kept)

    def unsaved(self) -> PolicyAttributes:
        found = {}
        for name, saver in self._savers.items():
            if name != "policy":
                saver.ignored |= vars(saver.plugin).keys() - self._module_names[name]
            found[name] = saver.unsaved(POLICY_KEYS) if name == "policy" else saver.changed()
        return {name: attributes for name, attributes in found.items() if attributes}


def restore_policy_attributes(policy: Any, saved: PolicyAttributes) -> None:
    models = [policy.model, *(each.network.model for each in getattr(policy, "_copies", ()))]
    restore_attributes(policy, saved.get("policy", {}))
    for model in (each for each in models if isinstance(each, nn.Module)):
        for name, module in _own_modules(model).items():
            restore_attributes(module, saved.get(name, {}))


def _own_modules(model: nn.Module) -> dict[str, nn.Module]:
    named = model.named_modules(prefix="model")
    return {name: module for name, module in named if not is_from_library(type(module))}
