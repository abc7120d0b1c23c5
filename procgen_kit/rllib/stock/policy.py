"""The kit's part of each of RLlib's policies, and that part's side for torch."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium

from procgen_kit.learning.adam import Adam
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.models import network_of
from procgen_kit.rllib.policy import TorchPolicyMixin, set_learning_rate

Space = gymnasium.Space[Any]


class StockPolicy:
    """It follows the kit's clock, since RLlib's knows nothing of seconds or of resuming."""

    model: Any
    config: dict[str, Any]
    outputs: Any = None
    """A subclass may define it: from a network's inputs to what is acted on, and values."""

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        self.settings, self.now = config["settings"], math.inf  # So it stays, in a rollout.
        self.on_learning: Callable[[int], None] = lambda rows: None
        super().__init__(observation_space, action_space, config)  # type: ignore[call-arg]

    def set_rates(self, lr: float, entropy_coeff: float | None) -> None:
        raise NotImplementedError

    def follow_schedules(self) -> None:
        s, entropy_coeff = self.settings, None
        if hasattr(s, "entropy_coeff"):
            entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        self.set_rates(scheduled(s.lr, s.lr_schedule, self.now), entropy_coeff)

    def learn_on_batch(self, minibatch: Any) -> Any:
        self.on_learning(len(minibatch))
        self.follow_schedules()
        return super().learn_on_batch(minibatch)  # type: ignore[misc]


class TorchSide(TorchPolicyMixin, StockPolicy):
    target_models: dict[Any, Any]

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        s = self.settings
        self.network = network_of(self, self.outputs)
        # RLlib has no hook for this that all its policies share, and steps whatever is listed here.
        self._optimizers = [Adam(self.model.parameters(), s.adam_epsilon, s.adam_epsilon_style)]
        for target in self._targets():
            target.eval()  # RLlib leaves dropout on in it.

    def set_rates(self, lr: float, entropy_coeff: float | None) -> None:
        set_learning_rate(self._optimizers[0], lr)
        self.cur_lr, self.entropy_coeff = lr, entropy_coeff

    def state_dict(self) -> dict[str, Any]:
        targets = [target.state_dict() for target in self._targets()]
        return super().state_dict() | {"targets": targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for target, saved in zip(self._targets(), state.get("targets", ()), strict=True):
            target.load_state_dict(saved)

    def _targets(self) -> list[Any]:
        return list(getattr(self, "target_models", {}).values())


class AdaptiveKL:
    """Saves the KL penalty's weight, which RLlib adapts as it goes."""

    settings: Any
    kl_coeff: Any

    def state_dict(self) -> dict[str, Any]:
        adapted = getattr(self, "kl_coeff_val", self.kl_coeff)  # TensorFlow's, or torch's.
        return super().state_dict() | {"kl_coeff": (self.settings.kl_coeff, adapted)}  # type: ignore[misc]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)  # type: ignore[misc]
        initial, adapted = state["kl_coeff"]
        if initial != self.settings.kl_coeff:  # The experiment has changed it.
            return
        if hasattr(self, "_set_kl_coeff"):
            self._set_kl_coeff(adapted)
        else:
            self.kl_coeff = adapted
