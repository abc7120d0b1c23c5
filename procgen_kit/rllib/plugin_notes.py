"""Say when a plugin's hook is not called, its state is not saved, or it learns nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tree

from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.unsaved import UnsavedState
from procgen_kit.sampling.batched import BatchedEnv
from procgen_kit.sampling.wrapper_state import stateless_wrappers

_ACT = "Override act(inputs) instead."
_STATE = "Use state_dict() and load_state_dict(state) instead."
_POLICY_HOOKS = {
    "compute_actions": _ACT,
    "compute_actions_from_input_dict": _ACT,
    "compute_single_action": _ACT,
    "action_sampler_fn": _ACT,
    "action_distribution_fn": _ACT,
    "extra_action_out": "Compute those columns in learn_on_batch instead.",
    "postprocess_trajectory": "Do that work in learn_on_batch, or in a reward transform.",
    "on_global_var_update": "Read self.now instead.",
    "get_state": _STATE,
    "set_state": _STATE,
}
_KIT_ATTRIBUTES: tuple[Any, ...] = (
    *("algorithm", "network", "model", "unwrapped_model", "now"),
    *("exploration", "global_timestep", "num_grad_updates"),
)


class PluginNotes:
    def __init__(self, policy: Any, callbacks: Callbacks, env: BatchedEnv) -> None:
        for note in _uncalled_hooks(policy, callbacks):
            print(f"Note: {note}")
        self._policy, self._first_weights = policy, _checksum(policy)
        self._should_learn = False
        plugins, saved = stateless_wrappers(env), [*_KIT_ATTRIBUTES]
        if not defines(callbacks, "state_dict"):
            plugins.append(callbacks)
        if isinstance(policy, BatchedPolicy) and not defines(policy, "state_dict"):
            plugins.append(policy)
            saved += [*policy._optimizers, *policy.model.parameters(), *policy.model.buffers()]
        self._unsaved = UnsavedState(plugins, env.num_envs, saved)

    def after_batch(self, row: dict[str, Any]) -> None:
        self._unsaved.report()
        # A policy that reports no statistics, or has a learning rate of 0, is not meant to learn.
        self._should_learn = row.get("learner") != {} and self._policy.settings.lr != 0

    def after_training(self) -> None:
        if self._should_learn and _checksum(self._policy) == self._first_weights:
            print("Note: this training did not change the model's weights.")


def _checksum(policy: Any) -> int:
    # Adding 0 turns -0.0 into 0.0, as the self-check does to a bias that is all zeros.
    return hash(tuple(np.add(each, 0).tobytes() for each in tree.flatten(policy.get_weights())))


def _uncalled_hooks(policy: Any, callbacks: Callbacks) -> Iterator[str]:
    for name, method in _own_methods(policy):
        if method in _POLICY_HOOKS:
            yield f"the kit never calls {name}.{method}. {_POLICY_HOOKS[method]}"
    known = [name for name in vars(Callbacks) if name.startswith("on_")]
    for name, method in _own_methods(callbacks):
        if method.startswith("on_") and method not in known:
            yield f"the kit never calls {name}.{method}. The hooks are {', '.join(known)}."
    for name, method in _own_methods(getattr(policy.model, "network", None)):
        if method in ("custom_loss", "metrics") and not defines(policy.model, method):
            yield f"the kit never calls {name}.{method}. Define it in the registered model class."


def defines(plugin: Any, method: str) -> bool:
    """Whether `plugin` has this method from a user's class, and not from the kit or a library."""
    return any(method == name for _, name in _own_methods(plugin))


def _own_methods(plugin: Any) -> Iterator[tuple[str, str]]:
    for base in type(plugin).__mro__:
        if base.__module__.partition(".")[0] not in ("ray", "procgen_kit", "torch", "abc"):
            yield from ((base.__name__, name) for name, x in vars(base).items() if callable(x))
