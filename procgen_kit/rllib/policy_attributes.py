"""Save what training changes in a policy and its model, outside their `state_dict`."""

from typing import Any
from unittest import mock

from torch import nn

from procgen_kit.learning.network_copy import NetworkCopy
from procgen_kit.plugins.attributes import (
    Attributes,
    AttributeSaver,
    module_attributes,
    restore_attributes,
)
from procgen_kit.rllib.policy import BatchedPolicy

POLICY_KEYS = ("model", "optimizers", "learning_rates", "copies")
"""The keys of `BatchedPolicy.state_dict()`."""
SET_BY_KIT = ("now", "exploring", "config", "view_requirements", "global_timestep")

PolicyAttributes = dict[str, Attributes]
"""The policy's own attributes under `policy`, and a module's under its name after `model.`."""


class PolicySaver:
    def __init__(self, policy: Any) -> None:
        """Call this before any state is loaded into `policy`."""
        self._policy_saver: AttributeSaver | None = None
        self._module_savers: dict[str, AttributeSaver] = {}
        model = policy.model
        if not isinstance(model, nn.Module):
            return
        by_kit = [*model.modules(), *model.parameters(), *model.buffers(), *policy._optimizers]
        if isinstance(policy, BatchedPolicy):
            copies = [name for name, x in vars(policy).items() if isinstance(x, NetworkCopy)]
            stand_ins: dict[str, Any] = dict.fromkeys(copies, mock.Mock())
            stand_ins |= {"_optimizers": [], "_copies": []}
            ignored = [*SET_BY_KIT, *policy.rllib_attributes, *copies]
            self._policy_saver = AttributeSaver(policy, by_kit, ignored, stand_ins)
        for name, kept in module_attributes(model).items():
            saver = AttributeSaver(model.get_submodule(name), by_kit, only=kept)
            self._module_savers[f"model.{name}"] = saver

    def unsaved(self) -> PolicyAttributes:
        found = {name: saver.changed() for name, saver in self._module_savers.items()}
        if self._policy_saver:
            found["policy"] = self._policy_saver.unsaved(POLICY_KEYS)
        return {name: attributes for name, attributes in found.items() if attributes}


def restore_policy_attributes(policy: Any, saved: PolicyAttributes) -> None:
    models = [policy.model, *(each.network.model for each in getattr(policy, "_copies", ()))]
    restore_attributes(policy, saved.get("policy", {}))
    for model in (each for each in models if isinstance(each, nn.Module)):
        for name, module in model.named_modules():
            restore_attributes(module, saved.get(f"model.{name}", {}))
