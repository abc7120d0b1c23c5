"""Say when a plugin's hook is not called, its state is not saved, or it learns nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tree

from procgen_kit.learning.schedules import scheduled
from procgen_kit.plugins.source import defines, names_used, own_methods
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.runs.unsaved import UnsavedState
from procgen_kit.sampling.levels import LevelSampler
from procgen_kit.sampling.wrapper_state import own_wrappers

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


class PluginNotes:
    def __init__(self, algorithm: Any) -> None:
        policy, callbacks, env = algorithm.get_policy(), algorithm.hooks, algorithm.env
        self._policy, self._first_weights = policy, _checksum(policy)
        self._should_learn = False
        self._unread_rate_keys = _unread_rate_keys(policy)
        plugins = [*own_wrappers(env), callbacks, algorithm]
        samplers = (
            list(algorithm.level_samplers.by_game.values()) if algorithm.level_samplers else []
        )
        plugins += samplers[:1]
        saved = [algorithm, algorithm.counters, policy]
        if isinstance(policy, BatchedPolicy):
            plugins.append(policy)
            saved += [*policy._optimizers, *policy.model.parameters(), *policy.model.buffers()]
        self._unsaved = UnsavedState(plugins, env.num_envs, saved)
        for note in _uncalled_hooks(policy, callbacks, samplers[:1]):
            print(f"Note: {note}")

    def after_batch(self, row: dict[str, Any]) -> None:
        self._unsaved.report()
        # A policy that reports no statistics, or has a learning rate of 0, is not meant to learn.
        self._should_learn = row.get("learner") != {} and self._policy.settings.lr != 0
        if self._should_learn and self._unread_rate_keys and not _has_scheduled_rate(self._policy):
            print(
                f"Note: {self._unread_rate_keys[0]} has no effect, because the policy does not "
                "give it to its optimiser. Call set_learning_rate, as docs/policies.md shows."
            )
            self._unread_rate_keys = []

    def after_training(self) -> None:
        if self._should_learn and _checksum(self._policy) == self._first_weights:
            print("Note: this training did not change the model's weights.")


def _unread_rate_keys(policy: Any) -> list[str]:
    """Name the learning-rate keys that the experiment sets, and a custom policy never mentions."""
    if not isinstance(policy, BatchedPolicy):
        return []
    settings, used = policy.settings, names_used(policy)
    fields = type(settings).model_fields
    given = [key for key in ("lr_schedule", "lr") if getattr(settings, key) != fields[key].default]
    return [key for key in given if key not in used]


def _has_scheduled_rate(policy: BatchedPolicy) -> bool:
    s = policy.settings
    rates = {group["lr"] for optimizer in policy._optimizers for group in optimizer.param_groups}
    schedule = s.lr_schedule if isinstance(s.lr_schedule, tuple) else None  # Or a user's own type.
    return scheduled(s.lr, schedule, policy.now) in rates


def _checksum(policy: Any) -> int:
    # Adding 0 turns -0.0 into 0.0, as the self-check does to a bias that is all zeros.
    return hash(tuple(np.add(each, 0).tobytes() for each in tree.flatten(policy.get_weights())))


def _uncalled_hooks(policy: Any, callbacks: Callbacks, samplers: list[Any]) -> Iterator[str]:
    never = "the kit never calls {0.__name__}.{1}.".format
    for owner, method, _ in own_methods(policy):
        if method in _POLICY_HOOKS:
            yield f"{never(owner, method)} {_POLICY_HOOKS[method]}"
    if isinstance(policy, BatchedPolicy) and "global_timestep" in names_used(policy):
        yield "the kit never advances a policy's global_timestep. Read self.now instead."
    for plugin, base in [(callbacks, Callbacks), *((each, LevelSampler) for each in samplers)]:
        known = [name for name in vars(base) if name.startswith("on_")]
        for owner, method, _ in own_methods(plugin):
            if method.startswith("on_") and method not in known:
                yield f"{never(owner, method)} The hooks are {', '.join(known)}."
    for owner, method, _ in own_methods(getattr(policy.model, "network", None)):
        if method in ("custom_loss", "metrics") and not defines(policy.model, method):
            yield f"{never(owner, method)} Define it in the registered model class."
