"""Refuse to train with a plugin whose hook, option, loss or learning rate would be ignored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tree

from evaluator.documents.errors import InputError
from procgen_kit.learning.objective import overrides
from procgen_kit.learning.schedules import scheduled
from procgen_kit.notes import note
from procgen_kit.plugins.source import defines, mentions, own_methods
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.runs.callbacks import Callbacks
from procgen_kit.sampling.levels import LevelSampler
from procgen_kit.training.envs import TrainingEnvs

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
    "get_state": _STATE,
    "set_state": _STATE,
    "improve": "PPO's hook is update(batch).",
    "descend": "PPO steps its model_optimizer.",
}
_ALGORITHM_HOOKS = dict.fromkeys(("save_checkpoint", "load_checkpoint"), _STATE)


class PluginChecks:
    def __init__(
        self, algorithm: KitAlgorithm, callbacks: Callbacks, envs: TrainingEnvs, is_new: bool
    ) -> None:
        """Unless the run `is_new`, its model's options can no longer be changed."""
        self._policy = policy = algorithm.get_policy()
        self._first_weights = _checksum(policy)
        self._should_learn = self.has_learnt = False
        samplers = list(envs.level_samplers.by_game.values())[:1] if envs.level_samplers else []
        problems = [
            *_uncalled_methods(policy, _POLICY_HOOKS),
            *_uncalled_methods(algorithm, _ALGORITHM_HOOKS),
            *_unknown_events(callbacks, Callbacks),
            *(problem for each in samplers for problem in _unknown_events(each, LevelSampler)),
            *_model_problems(policy),
        ]
        for key in getattr(policy.model, "unused_options", ()) if is_new else ():
            model = type(policy.model).__name__
            problems.append(f"{model} does not take the option {key}. Remove or correct it.")
        if problems:
            raise InputError("\n".join(problems))

    def after_batch(self, stats: dict[str, float]) -> None:
        policy = self._policy
        # A policy that reports no statistics, or has a learning rate of 0, is not meant to learn.
        self._should_learn = bool(stats) and policy.settings.lr != 0
        self.has_learnt = self.has_learnt or _checksum(policy) != self._first_weights
        if self.has_learnt and isinstance(policy, BatchedPolicy):
            _check_model_losses_are_trained(policy)
            _check_rate_is_read(policy)

    def after_training(self) -> None:
        if self._should_learn and not self.has_learnt:
            note("this training did not change the model's weights.")


def _checksum(policy: Any) -> int:
    # Adding 0 turns -0.0 into 0.0, as the self-check does to a bias that is all zeros.
    return hash(tuple(np.add(each, 0).tobytes() for each in tree.flatten(policy.get_weights())))


def _uncalled_methods(plugin: Any, advice: dict[str, str]) -> Iterator[str]:
    """Name each method in `advice` that the plugin defines, unless it calls that method itself."""
    for owner, method, _ in own_methods(plugin):
        if method in advice and not mentions(plugin, method):
            yield f"the kit never calls {owner.__name__}.{method}. {advice[method]}"


def _unknown_events(plugin: Any, base: type) -> Iterator[str]:
    known = [name for name in vars(base) if name.startswith("on_")]
    unknown = [name for name in dir(type(plugin)) if name.startswith("on_") and name not in known]
    return _uncalled_methods(plugin, dict.fromkeys(unknown, f"The hooks are {', '.join(known)}."))


def _model_problems(policy: Any) -> Iterator[str]:
    model = policy.model
    misplaced = [name for name in ("custom_loss", "metrics") if not defines(model, name)]
    advice = dict.fromkeys(misplaced, "Define it in the registered model class.")
    yield from _uncalled_methods(getattr(model, "network", None), advice)
    is_unrolled = policy.is_recurrent() and not getattr(model, "resets_itself", False)
    if isinstance(policy, BatchedPolicy) and is_unrolled and overrides(model, "custom_loss"):
        yield (
            "this recurrent model runs one time step at a time, so its custom_loss would see only "
            "the last. Return the loss as an extra output (docs/models.md), or use `run: PPO`."
        )


def _check_model_losses_are_trained(policy: BatchedPolicy) -> None:
    if not (policy.network.skipped_model_losses and defines(policy, "learn_on_batch")):
        return
    if not any(mentions(policy, name) for name in ("extras", "extra_outputs", "custom_loss")):
        raise InputError(
            "the model's own losses are not trained, because the policy does not call "
            "self.network.backward, which adds them. Call it, or remove those losses."
        )


def _check_rate_is_read(policy: BatchedPolicy) -> None:
    """Refuse a learning rate that the policy never mentions, and that no optimiser has."""
    s = policy.settings
    schedule = s.lr_schedule if isinstance(s.lr_schedule, tuple) else None  # Or a user's own type.
    rates = {group["lr"] for optimizer in policy._optimizers for group in optimizer.param_groups}
    if scheduled(s.lr, schedule, policy.now) in rates:
        return
    for key in ("lr_schedule", "lr"):
        if getattr(s, key) != type(s).model_fields[key].default and not mentions(policy, key):
            raise InputError(
                f"config.{key} would have no effect, because the policy does not give it to its "
                "optimiser. Call set_learning_rate, as docs/policies.md shows, or remove the key."
            )
