"""Between RLlib's `ModelV2` and a plain network, in both directions."""

import inspect
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import gymnasium
import torch
import tree
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import Tensor, nn

from procgen_kit.learning.execution.config import choose_execution
from procgen_kit.learning.network import Columns, Forward, Network, Recurrence, select_rows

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
        options = options or model_config["custom_model_config"]  # DQN does not hand them on.
        self.network = self.build(obs_space, num_outputs, **options)
        self._asks_for = (
            inspect.signature(self.network.forward).parameters.keys() & MODEL_INPUTS[1:]
        )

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

    @property
    def resets_itself(self) -> bool:
        """Whether the network is told where episodes start, and so can take whole sequences."""
        return "episode_starts" in self._asks_for

    def get_initial_state(self) -> list[Tensor]:
        size = getattr(self.network, "state_size", 0)
        return [torch.zeros(size)] if size else []

    def forward(
        self, input_dict: Mapping[str, Any], state: list[Tensor], seq_lens: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        more = {name: _column(input_dict, name) for name in self._asks_for}
        more |= {"state": state[0]} if state else {}
        logits, self._values, *state = self.network(input_dict["obs"], **more)
        return logits, state

    def value_function(self) -> Tensor:
        return self._values.reshape(-1)


def _column(input_dict: Mapping[str, Any], name: str) -> Tensor:
    if name in input_dict:
        return input_dict[name]
    # RLlib's own algorithms mark no starts. They cut their sequences there, and reset the state.
    first = tree.flatten(input_dict["obs"])[0]
    kind = torch.bool if name == "episode_starts" else torch.int64
    return torch.zeros(len(first), dtype=kind, device=first.device)


class _InputDict(UserDict[str, Any]):
    """A `SampleBatch` would lose `is_training` when `ModelV2` copies it."""

    @property
    def is_training(self) -> bool:
        return self["is_training"]


def network_of(policy: Any, own: Forward | None = None) -> Network:
    """Call this after the policy's `__init__`, which on CUDA replaces the model with a copy."""
    model, settings = policy.model, policy.config["settings"]
    initial = [torch.as_tensor(each).to(policy.device) for each in model.get_initial_state()]

    def forward(columns: Columns) -> tuple[Tensor, ...]:
        inputs = {key: columns[key] for key in MODEL_INPUTS}
        if not initial:
            return _call(model, inputs, [])[:2]
        length = columns.get("sequence_length", 1)
        state = columns["state"][::length]
        if not getattr(model, "resets_itself", False):
            return _step_by_step(model, inputs, state, initial)
        logits, values, (state,) = _call(model, inputs, [state])
        return logits, values, state

    size = sum(each.numel() for each in initial)
    recurrence = Recurrence(size, settings.num_envs, settings.model.max_seq_len) if size else None
    execution = choose_execution(settings, model, policy.device)
    return Network(model, own or forward, policy.device, execution, recurrence)


def _call(model: Any, inputs: Columns, state: list[Tensor]) -> tuple[Any, ...]:
    seq_lens = None
    if state:
        length = len(inputs["episode_starts"]) // len(state[0])
        seq_lens = torch.full((len(state[0]),), length, device=state[0].device)
    logits, state = model(_InputDict(inputs, is_training=model.training), state, seq_lens)
    return logits, model.value_function().reshape(-1), state


def _step_by_step(
    model: Any, inputs: Columns, state: Tensor, initial: list[Tensor]
) -> tuple[Tensor, ...]:
    """For a model that cannot reset its state within a sequence, as RLlib's own cannot."""
    length, sizes = len(inputs["episode_starts"]) // len(state), [s.numel() for s in initial]
    fresh, outputs = torch.cat([each.flatten() for each in initial]).float(), []
    for t in range(length):
        now = select_rows(inputs, slice(t, None, length))
        parts = torch.where(now["episode_starts"][:, None], fresh, state).split(sizes, dim=1)
        shaped = [part.reshape(-1, *like.shape) for part, like in zip(parts, initial, strict=True)]
        *output, after = _call(model, now, shaped)
        state = torch.cat([each.reshape(len(state), -1) for each in after], dim=1).float()
        outputs.append(output)
    logits, values = (torch.stack(each, 1).flatten(0, 1) for each in zip(*outputs, strict=True))
    return logits, values, state
