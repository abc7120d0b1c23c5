"""The base of hand-written policies, and the thin `ModelV2` over a plain network."""

import inspect
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import gymnasium
import torch
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.torch_policy import TorchPolicy
from torch import Tensor, nn

from evaluator.documents.errors import InputError
from procgen_kit.learning.network import Columns, Network
from procgen_kit.learning.tuning import choose_tuning

MODEL_INPUTS = ("obs", "prev_actions", "episode_starts")


class ActorCritic(TorchModelV2, nn.Module):
    """An RLlib model around any `nn.Module` that maps observations to logits and values."""

    def __init__(
        self,
        obs_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        num_outputs: int,
        model_config: dict[str, Any],
        name: str,
        **options: Any,
    ) -> None:
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        self.network = self.build(obs_space, num_outputs, **options)

    def build(self, *args: Any, **options: Any) -> nn.Module:
        """`build(observation_space, num_actions, **custom_model_config)` makes the network."""
        raise NotImplementedError(f"{type(self).__name__} needs a build() method.")

    @classmethod
    def option_names(cls) -> list[str] | None:
        """The options that `build` takes, or None if it takes any."""
        parameters = list(inspect.signature(cls.build).parameters.values())
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            return None
        return [each.name for each in parameters[3:]]

    def forward(
        self, input_dict: Mapping[str, Any], state: list[Tensor], seq_lens: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        logits, self._values = self.network(input_dict["obs"])
        return logits, state

    def value_function(self) -> Tensor:
        return self._values.reshape(-1)


class _InputDict(UserDict[str, Any]):
    """A `SampleBatch` would lose `is_training` when `ModelV2` copies it."""

    @property
    def is_training(self) -> bool:
        return self["is_training"]


def network_of(policy: Any) -> Network:
    """Call this after the policy's `__init__`, which on CUDA replaces the model with a copy."""
    model = policy.model
    if model.get_initial_state():
        raise InputError(
            f"the model {type(model).__name__} is recurrent, and the kit carries no state between "
            "steps. Remove get_initial_state(), and stack frames for memory."
        )

    def forward(columns: Columns) -> tuple[Tensor, Tensor]:
        inputs = _InputDict({key: columns[key] for key in MODEL_INPUTS}, is_training=model.training)
        logits, _ = model(inputs, [], None)
        return logits, model.value_function().reshape(-1)

    tuning = choose_tuning(policy.config["settings"], model, policy.device)
    return Network(model, forward, policy.device, tuning)


class SavesState:
    """Weights and optimisers as arrays. Extend both methods to save a policy's own state."""

    model: Any
    _optimizers: list[torch.optim.Optimizer]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            detail = " ".join(str(error).split()[:60])
            raise InputError(
                f"the checkpoint does not fit the model as it is now. {detail} "
                "Put back the model's and the env's code as they were in training."
            ) from None
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=False):
            # Only the moments are loaded: the rates are the experiment's, which may have changed.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})


class BatchedPolicy(SavesState, TorchPolicy):
    """A `TorchPolicy` whose `learn_on_batch` is given a whole batch, and is the whole update."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        config: dict[str, Any],
    ) -> None:
        self.settings: Any = config["settings"]
        self.now = 0.0
        """Where the run's schedules stand: in steps or seconds, as `schedule_by` says."""
        super().__init__(observation_space, action_space, config)
        self.network = network_of(self)

    def act(self, inputs: Columns) -> tuple[Tensor, Tensor]:
        """Logits [N, A] and values [N], for sampling and for rollout."""
        return self.network.act(inputs)

    def by_time(self, column: Tensor) -> Tensor:
        """A batch's flat column as [T, N, ...], without a copy."""
        return column.unflatten(0, (-1, self.settings.num_envs))


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
