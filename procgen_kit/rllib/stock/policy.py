"""The kit's part of each of RLlib's policies, and that part's side for torch."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium

from procgen_kit.learning.adam import Adam
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.models import make_network
from procgen_kit.rllib.policy import TorchPolicyMixin, set_learning_rate

Space = gymnasium.Space[Any]


class StockPolicy:
    """Runs schedules on the kit's clock, since RLlib's supports neither seconds nor resuming."""

    model: Any
    config: dict[str, Any]
    outputs: Any = None
    """An optional method that maps network inputs to logits (or Q-values) and state values."""

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        self.settings = config["settings"]
        self.now = math.inf  # Only training sets this, so a rollout uses the schedules' end values.
        self.on_learning: Callable[[int], None] = lambda rows: None
        super().__init__(observation_space, action_space, config)  # type: ignore[call-arg]

    def set_rates(self, lr: float, entropy_coeff: float | None) -> None:
        raise NotImplementedError

    def apply_schedules(self) -> None:
        s, entropy_coeff = self.settings, None
        if hasattr(s, "entropy_coeff"):
            entropy_coeff = scheduled(s.entropy_coeff, s.entropy_coeff_schedule, self.now)
        self.set_rates(scheduled(s.lr, s.lr_schedule, self.now), entropy_coeff)

    def learn_on_batch(self, minibatch: Any) -> Any:
        self.on_learning(len(minibatch))
        self.apply_schedules()
        return super().learn_on_batch(minibatch)  # type: ignore[misc]


class TorchAdapter(TorchPolicyMixin, StockPolicy):
    target_models: dict[Any, Any]

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        s = self.settings
        self.network = make_network(self, self.outputs)
        # RLlib's policies share no hook for the optimiser, but all of them step this list.
        self._optimizers = [Adam(self.model.parameters(), s.adam_epsilon, s.adam_epsilon_style)]
        for target in self._targets():
            target.eval()  # RLlib would leave dropout enabled in the target network.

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
    """Saves and restores the KL penalty coefficient, which RLlib adapts during training."""

    settings: Any
    kl_coeff: Any

    def state_dict(self) -> dict[str, Any]:
        adapted = getattr(self, "kl_coeff_val", self.kl_coeff)  # TensorFlow uses `kl_coeff_val`.
        return super().state_dict() | {"kl_coeff": (self.settings.kl_coeff, adapted)}  # type: ignore[misc]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)  # type: ignore[misc]
        initial, adapted = state["kl_coeff"]
        if initial != self.settings.kl_coeff:  # The user changed `kl_coeff`: use the new value.
            return
        if hasattr(self, "_set_kl_coeff"):
            self._set_kl_coeff(adapted)
        else:
            self.kl_coeff = adapted
