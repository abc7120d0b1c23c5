"""Base classes for custom models and policies, and their adapters to RLlib's `ModelV2`."""

import inspect
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import torch
import tree
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.torch_policy import TorchPolicy
from torch import Tensor, nn

from evaluator.documents.errors import InputError
from procgen_kit.experiment.listed import Augmentations, load_listed
from procgen_kit.learning.augment import augment_observations
from procgen_kit.learning.execution.config import choose_execution
from procgen_kit.learning.network import Columns, Forward, Network, Recurrence, select_rows
from procgen_kit.plugins.scan import PluginKind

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

    def build(self, *args: Any, **options: Any) -> nn.Module:
        """Return the network. Called as `build(observation_space, num_actions, **options)`."""
        raise NotImplementedError(f"{type(self).__name__} needs a build() method.")

    @classmethod
    def option_names(cls) -> list[str] | None:
        """Return the option names that `build` accepts, or None if it accepts any keyword."""
        parameters = list(inspect.signature(cls.build).parameters.values())
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            return None
        return [each.name for each in parameters[3:]]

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
        logits, self._values, *state = self.network(input_dict["obs"], **extra)
        return logits, state

    def value_function(self) -> Tensor:
        return self._values.reshape(-1)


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


def make_network(policy: Any, custom_forward: Forward | None = None) -> Network:
    """Wrap the policy's model. Call after RLlib's `__init__`, which copies the model on CUDA."""
    model, settings = policy.model, policy.config["settings"]
    initial = [torch.as_tensor(each).to(policy.device) for each in model.get_initial_state()]

    def forward(columns: Columns) -> tuple[Tensor, ...]:
        inputs = {key: columns[key] for key in MODEL_INPUTS}
        if not initial:
            return _call_model(model, inputs, [])[:2]
        length = columns.get("sequence_length", 1)
        state = columns["state"][::length]
        if not getattr(model, "resets_itself", False):
            return _unroll(model, inputs, state, initial)
        logits, values, (state,) = _call_model(model, inputs, [state])
        return logits, values, state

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
    return logits, model.value_function().reshape(-1), state


def _unroll(
    model: Any, inputs: Columns, state: Tensor, initial: list[Tensor]
) -> tuple[Tensor, ...]:
    """Unroll a recurrent model that cannot reset its state mid-sequence, as RLlib's cannot."""
    length = len(inputs["episode_starts"]) // len(state)
    sizes = [each.numel() for each in initial]
    reset_state = torch.cat([each.flatten() for each in initial]).float()
    outputs = []
    for t in range(length):
        step = select_rows(inputs, slice(t, None, length))
        parts = torch.where(step["episode_starts"][:, None], reset_state, state).split(sizes, dim=1)
        shaped = [part.reshape(-1, *like.shape) for part, like in zip(parts, initial, strict=True)]
        *output, next_state = _call_model(model, step, shaped)
        state = torch.cat([each.reshape(len(state), -1) for each in next_state], dim=1).float()
        outputs.append(output)
    logits, values = (torch.stack(each, 1).flatten(0, 1) for each in zip(*outputs, strict=True))
    return logits, values, state


def checkpoint_mismatch(detail: object) -> InputError:
    return InputError(
        f"the checkpoint does not fit the model as it is now. {' '.join(str(detail).split()[:60])} "
        "Restore the model and env code that was used for training."
    )


class TorchPolicyMixin:
    """The methods that the kit needs on every torch policy: acting, saving and loading."""

    model: Any
    network: Network
    _optimizers: list[torch.optim.Optimizer]

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        """Return logits [N, A], values [N] and any recurrent state, for sampling and rollouts."""
        return self.network.act(inputs)

    def describe(self) -> str:
        return f"{self.network.device}, {torch.get_num_threads()} threads, {self.network.execution}"

    def is_finite(self) -> bool:
        return all(torch.isfinite(weight).all() for weight in self.model.parameters())

    def state_dict(self) -> dict[str, Any]:
        """Return weights and optimiser state. To save more, extend this and `load_state_dict`."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise checkpoint_mismatch(error) from None
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=False):
            # Load only the moments: the experiment may now set different learning rates.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})


class BatchedPolicy(TorchPolicyMixin, TorchPolicy):
    """A `TorchPolicy` whose `learn_on_batch` receives a whole batch and runs the entire update."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        config: dict[str, Any],
    ) -> None:
        self.settings: Any = config["settings"]
        self.now = 0.0
        """The current position in the schedules, in the unit that `schedule_by` names."""
        super().__init__(observation_space, action_space, config)
        self.network = make_network(self)

    def learn_on_batch(self, samples: Any) -> Any:
        """Override this to update on T × N rows, and return `{"learner_stats": {...}}`."""
        return super().learn_on_batch(samples)

    def augmenter(self, listed: Augmentations) -> Callable[[Any], Any]:
        """Return a function that applies the `listed` augmentations to observation tensors."""
        functions = load_listed(listed, PluginKind.AUGMENTATION, self.config["registry"])
        return partial(augment_observations, space=self.observation_space, augmentations=functions)

    def by_time(self, column: Tensor) -> Tensor:
        """View a batch column of T × N rows as [T, N, ...], without copying it."""
        return column.unflatten(0, (-1, self.settings.num_envs))


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
