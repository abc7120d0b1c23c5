"""The base class for custom policies, and what the kit needs of every torch policy."""

import copy
from functools import cached_property
from typing import Any

import gymnasium
import torch
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.torch_policy import TorchPolicy
from ray.rllib.utils import force_list
from torch import Tensor

from evaluator.documents.errors import InputError
from procgen_kit.experiment.listed import Augmentations, AuxiliaryLossList, load_listed
from procgen_kit.learning.augment import Augmenter
from procgen_kit.learning.network import Columns, Network
from procgen_kit.learning.network_copy import NetworkCopy
from procgen_kit.notes import note
from procgen_kit.plugins.scan import PluginKind
from procgen_kit.rllib.model import ActorCritic, make_network

__all__ = ["ActorCritic", "BatchedPolicy", "TorchPolicyMixin", "set_learning_rate"]

# In `BatchedPolicy.config`, these keep the form that RLlib needs.
_RLLIB_KEYS = ("model", "num_gpus", "callbacks", "exploration_config", "settings", "registry")


def checkpoint_mismatch(
    detail: object, fix: str = "Restore the model and env code that was used for training."
) -> InputError:
    summary = " ".join(str(detail).split()[:60])
    return InputError(f"the checkpoint does not fit the model as it is now. {summary} {fix}")


def _by_part(weights: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group a model's weights by its top-level modules: its network, and any auxiliary heads."""
    parts: dict[str, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        parts.setdefault(name.partition(".")[0], {})[name] = weight
    return parts


class TorchPolicyMixin:
    """The methods that the kit needs on every torch policy: acting, saving and loading."""

    model: Any
    network: Network
    _optimizers: list[torch.optim.Optimizer]

    @property
    def acting_network(self) -> Network:
        return self.network

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        """Return logits [N, A], values [N] and any recurrent state, for sampling and rollouts."""
        return self.acting_network.act(inputs)

    def describe(self) -> str:
        return f"{self.network.device}, {torch.get_num_threads()} threads, {self.network.execution}"

    def is_finite(self) -> bool:
        """Whether every weight is finite. Summing, unlike `all`, waits for a GPU only once."""
        return not sum(~weight.isfinite().all() for weight in self.model.parameters())

    def state_dict(self) -> dict[str, Any]:
        """Return weights and optimiser state. To save more, extend this and `load_state_dict`."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self._optimizers],
        }

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load the weights to fine-tune. The two runs may have different auxiliary heads."""
        own, saved = _by_part(self.model.state_dict()), _by_part(weights)
        if own.keys() & saved.keys():
            weights = {k: v for part in own for k, v in saved.get(part, own[part]).items()}
        try:
            self.model.load_state_dict(weights)
        except RuntimeError as error:
            fix = "--fine-tune needs the same model code, observations, actions and output layers."
            raise checkpoint_mismatch(error, fix) from None
        if new := sorted(own.keys() - saved.keys()):
            note(f"the checkpoint has no weights for {', '.join(new)}, which start fresh.")
        if unused := sorted(saved.keys() - own.keys()):
            note(f"this experiment does not use the checkpoint's {', '.join(unused)}.")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise checkpoint_mismatch(error) from None
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=False):
            # Load only the moments: the experiment may now set different learning rates.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
            _lay_out_moments(optimizer)


def _lay_out_moments(optimizer: torch.optim.Optimizer) -> None:
    """Give loaded moments their weights' layout, without which a GPU updates them one at a time."""
    for weight in (each for group in optimizer.param_groups for each in group["params"]):
        moments = optimizer.state.get(weight, {})
        for name, moment in moments.items():
            if isinstance(moment, Tensor) and moment.dim() == 4 and moment.shape == weight.shape:
                moments[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)


class BatchedPolicy(TorchPolicyMixin, TorchPolicy):
    """A `TorchPolicy` whose `learn_on_batch` receives a whole batch and runs the entire update."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        config: dict[str, Any],
    ) -> None:
        subclass_attributes = set(vars(self))
        self.settings: Any = config["settings"]
        self.now = 0.0
        """The current position in the schedules, in the unit that `schedule_by` names."""
        self.exploring = True
        """False while the policy is being scored: in a rollout, or a test on unseen levels."""
        values = self.settings.model_dump(warnings=False) | {
            "train_batch_size": self.settings.batch_size
        }
        config = config | {key: value for key, value in values.items() if key not in _RLLIB_KEYS}
        self.rollout_copy: NetworkCopy | None = None
        """If set, this network plays in place of `network` when the policy is not exploring."""
        self._copies: list[NetworkCopy] = []
        # RLlib asks for the optimisers as soon as it has the model, which is too early for `setup`.
        self.__dict__["optimizer"] = list
        super().__init__(observation_space, action_space, config)
        del self.__dict__["optimizer"]
        self.rllib_attributes = [
            name for name in vars(self).keys() - subclass_attributes if name.startswith("_")
        ]

        self.setup()
        self._optimizers = force_list(self.optimizer())
        self._initial_rates = self._group_rates()
        indices = {weight: i for i, weight in enumerate(self.model.parameters())}
        self.multi_gpu_param_groups = [  # RLlib's own `learn_on_batch` reads this.
            {indices[w] for group in each.param_groups for w in group["params"] if w in indices}
            for each in self._optimizers
        ]
        self.network  # noqa: B018 (It sets the weights' layout, so build it before any are loaded.)

    def setup(self) -> None:
        """Override this to create the policy's parts. `model`, `device` and `settings` exist."""

    @cached_property
    def network(self) -> Network:  # type: ignore[override]
        """Built as late as possible, because how it runs depends on the layers in the model."""
        return make_network(self, self.model)

    @property
    def acting_network(self) -> Network:
        if self.rollout_copy and not self.exploring:
            return self.rollout_copy.network
        return self.network

    def learn_on_batch(self, samples: SampleBatch) -> Any:
        """Override this to update on T × N rows, and return `{"learner_stats": {...}}`."""
        return super().learn_on_batch(samples)

    def copy_network(self) -> NetworkCopy:
        """Return a second network, which checkpoints hold too. Call this in `setup`."""
        self._copies.append(NetworkCopy(make_network(self, copy.deepcopy(self.model)), self.model))
        return self._copies[-1]

    def augmenter(self, listed: Augmentations) -> Augmenter:
        functions = load_listed(listed, PluginKind.AUGMENTATION, self.config["registry"])
        actions = int(self.action_space.n), self.config["idle_action"]
        return Augmenter(functions, self.observation_space, *actions, self.is_recurrent())

    def make_auxiliary_losses(self, listed: AuxiliaryLossList) -> dict[str, Any]:
        """Construct each of the `listed` losses with this policy, and return them by name."""
        names = [entry.name for entry in listed]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the auxiliary loss {repeated[0]} is enabled twice. Remove one.")
        classes = load_listed(listed, PluginKind.AUXILIARY_LOSS, self.config["registry"])
        return {name: make(self) for name, make in zip(names, classes, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "learning_rates": list(zip(self._initial_rates, self._group_rates(), strict=False)),
            "copies": [each.state_dict() for each in self._copies],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # A torch scheduler goes on from its optimiser's rate, unless the experiment sets a new one.
        saved_rates = state.get("learning_rates", ())
        groups = zip(self._parameter_groups(), self._initial_rates, saved_rates, strict=False)
        for group, initial, (saved_initial, rate) in groups:
            if initial == saved_initial:
                group["lr"] = rate
        for network_copy in self._copies:
            network_copy.update()  # For a copy that the checkpoint's run did not have.
        for network_copy, saved in zip(self._copies, state.get("copies", ()), strict=False):
            network_copy.load_state_dict(saved)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        super().load_weights(weights)
        for network_copy in self._copies:
            network_copy.update()

    def by_time(self, column: Tensor) -> Tensor:
        """View a batch column of T × N rows as [T, N, ...], without copying it."""
        return column.unflatten(0, (-1, self.settings.num_envs))

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _group_rates(self) -> list[float]:
        return [float(group.get("lr", 0)) for group in self._parameter_groups()]


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
