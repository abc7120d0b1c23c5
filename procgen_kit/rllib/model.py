"""The base class for custom models, and the calls that run any `TorchModelV2` on a batch."""

import inspect
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import gymnasium
import torch
import tree
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import Tensor, nn

from evaluator.documents.errors import Failure
from procgen_kit.learning.columns import Columns, Recurrence, select_rows
from procgen_kit.learning.execution.config import choose_execution
from procgen_kit.learning.execution.executor import Forward
from procgen_kit.learning.network import Network
from procgen_kit.learning.objective import extra_outputs
from procgen_kit.plugins.source import takes_any_keyword

MODEL_INPUTS = ("obs", "prev_actions", "episode_starts")


class ActorCritic(TorchModelV2, nn.Module):
    """An RLlib model that wraps any `nn.Module` that maps observations to logits and values."""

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
        options = options or model_config["custom_model_config"]  # DQN passes no options.
        self.network = self.build(obs_space, num_outputs, **options)
        parameters = inspect.signature(self.network.forward).parameters
        self._extra_inputs = parameters.keys() & MODEL_INPUTS[1:]
        self._extra_outputs: dict[str, Tensor] = {}

    def build(self, *args: Any, **options: Any) -> nn.Module:
        """Return the network. Called as `build(observation_space, num_actions, **options)`."""
        raise NotImplementedError(f"{type(self).__name__} needs a build() method.")

    @classmethod
    def option_names(cls) -> list[str] | None:
        """Return the option names that `build` accepts, or None if it accepts any keyword."""
        if takes_any_keyword(cls.build):
            return None
        return list(inspect.signature(cls.build).parameters)[3:]

    @property
    def resets_itself(self) -> bool:
        """Whether the network resets its state at episode starts, and can run on sequences."""
        return "episode_starts" in self._extra_inputs

    def get_initial_state(self) -> list[Tensor]:
        size = getattr(self.network, "state_size", 0)
        return [torch.zeros(size)] if size else []

    def forward(
        self, input_dict: Mapping[str, Any], state: list[Tensor], seq_lens: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        extra = {name: _column(input_dict, name) for name in self._extra_inputs}
        extra |= {"state": state[0]} if state else {}
        logits, self._values, *rest = self.network(input_dict["obs"], **extra)
        self._extra_outputs = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
        if len(rest) < len(state):
            raise Failure(
                f"{type(self.network).__name__} has a state_size, so its forward should return the "
                "next state after the logits and values."
            )
        if len(rest) > len(state) and self.training:
            raise Failure(
                f"{type(self.network).__name__} returns more than its logits, values and state, "
                'and the rest would be ignored. Put a loss in a dict: {"my_loss": errors}.'
            )
        return logits, rest[: len(state)]

    def value_function(self) -> Tensor:
        return self._values.reshape(-1)

    def extra_outputs(self) -> dict[str, Tensor]:
        """Return the named extra outputs of the latest forward pass."""
        return self._extra_outputs


def _column(input_dict: Mapping[str, Any], name: str) -> Tensor:
    if name in input_dict:
        return input_dict[name]
    # Use zeros if RLlib omits the column. Its sequences never span episodes, so need no resets.
    first = tree.flatten(input_dict["obs"])[0]
    dtype = torch.bool if name == "episode_starts" else torch.int64
    return torch.zeros(len(first), dtype=dtype, device=first.device)


class _InputDict(UserDict[str, Any]):
    """A model's `input_dict`. A `SampleBatch` would lose `is_training` when RLlib copies it."""

    @property
    def is_training(self) -> bool:
        return self["is_training"]


def make_network(policy: Any, model: Any, custom_forward: Forward | None = None) -> Network:
    """Wrap a model of the policy's. Call it after RLlib's `__init__`, which copies one on CUDA."""
    settings = policy.config["settings"]
    initial = [torch.as_tensor(each).to(policy.device) for each in model.get_initial_state()]

    def forward(columns: Columns) -> tuple[Any, ...]:
        inputs = {key: columns[key] for key in MODEL_INPUTS}
        if not initial:
            logits, values, _, extras = _call_model(model, inputs, [])
            return logits, values, extras
        length = columns.get("sequence_length", 1)
        state = columns["state"][::length]
        if not getattr(model, "resets_itself", False):
            return _unroll(model, inputs, state, initial)
        logits, values, (state,), extras = _call_model(model, inputs, [state])
        return logits, values, state, extras

    size = sum(each.numel() for each in initial)
    recurrence = Recurrence(size, settings.num_envs, settings.model.max_seq_len) if size else None
    execution = choose_execution(settings, model, policy.device)
    return Network(model, custom_forward or forward, policy.device, execution, recurrence)


def _call_model(model: Any, inputs: Columns, state: list[Tensor]) -> tuple[Any, ...]:
    seq_lens = None
    if state:
        length = len(inputs["episode_starts"]) // len(state[0])
        seq_lens = torch.full((len(state[0]),), length, device=state[0].device)
    logits, state = model(_InputDict(inputs, is_training=model.training), state, seq_lens)
    values, extras = model.value_function().reshape(-1), extra_outputs(model)
    rows = len(inputs["episode_starts"])
    for name, output in [("logits", logits), ("values", values), *extras.items()]:
        if not isinstance(output, Tensor) or output.shape[:1] != (rows,):
            found: object = type(output).__name__
            if isinstance(output, Tensor):
                found = list(output.shape) or "a single number"
            raise Failure(
                f"the model's output {name!r} is {found} for {rows} observations. Return a tensor "
                "that has one row for each observation."
            )
    return logits, values, state, extras


def _unroll(model: Any, inputs: Columns, state: Tensor, initial: list[Tensor]) -> tuple[Any, ...]:
    """Unroll a recurrent model that cannot reset its state mid-sequence, as RLlib's cannot."""
    length = len(inputs["episode_starts"]) // len(state)
    sizes = [each.numel() for each in initial]
    reset_state = torch.cat([each.flatten() for each in initial]).float()
    outputs = []
    for t in range(length):
        step = select_rows(inputs, slice(t, None, length))
        parts = torch.where(step["episode_starts"][:, None], reset_state, state).split(sizes, dim=1)
        shaped = [part.reshape(-1, *like.shape) for part, like in zip(parts, initial, strict=True)]
        logits, values, next_state, extras = _call_model(model, step, shaped)
        state = torch.cat([each.reshape(len(state), -1) for each in next_state], dim=1).float()
        outputs.append((logits, values, extras))
    logits, values, extras = tree.map_structure(
        lambda *steps: torch.stack(steps, 1).flatten(0, 1), *outputs
    )
    return logits, values, state, extras
