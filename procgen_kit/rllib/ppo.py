"""RLlib's own PPO policy, with `vf_clip_param` meaning what it means everywhere else in the kit.

In RLlib 2.61 the key caps the squared error itself, so that the usual 0.2 leaves the critic
with no gradient. In the baseline, and here, it bounds how far a value may move in one update.
"""

from typing import Any

import gymnasium
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.utils.torch_utils import sequence_mask
from torch import Tensor

from procgen_kit.learning.losses import clipped_squared_error
from procgen_kit.learning.network import Columns, clip_gradients
from procgen_kit.learning.schedules import scheduled
from procgen_kit.rllib.models import network_of
from procgen_kit.rllib.policy import SavesState, set_learning_rate


class StockPPOPolicy(SavesState, PPOTorchPolicy):
    """RLlib's config must have its own `vf_clip_param` switched off, at infinity."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        config: dict[str, Any],
    ) -> None:
        self.settings, self.now = config["settings"], 0.0
        super().__init__(observation_space, action_space, config)
        self.network = network_of(self)
        self._optimizers[0].param_groups[0]["eps"] = self.settings.adam_epsilon

    def act(self, inputs: Columns) -> tuple[Tensor, ...]:
        return self.network.act(inputs)

    def learn_on_batch(self, minibatch: Any) -> dict[str, Any]:
        """Follows the kit's clock, since RLlib's knows nothing of seconds or of resuming."""
        settings = self.settings
        set_learning_rate(
            self._optimizers[0], scheduled(settings.lr, settings.lr_schedule, self.now)
        )
        self.entropy_coeff = scheduled(
            settings.entropy_coeff, settings.entropy_coeff_schedule, self.now
        )
        result: dict[str, Any] = super().learn_on_batch(minibatch)
        return result

    def loss(self, model: Any, dist_class: Any, train_batch: Any) -> Tensor:
        total: Tensor = super().loss(model, dist_class, train_batch)
        stats, settings = model.tower_stats, self.settings
        real: Any = slice(None)
        if model.get_initial_state():  # RLlib pads a recurrent model's sequences.
            lengths = train_batch["seq_lens"]
            real = sequence_mask(lengths, len(train_batch["actions"]) // len(lengths)).flatten()
        vf_loss = clipped_squared_error(
            model.value_function(),
            train_batch["vf_preds"],
            train_batch["value_targets"],
            settings.vf_clip_param,
        )[real].mean()
        total = total + settings.vf_loss_coeff * (vf_loss - stats["mean_vf_loss"])
        logp = dist_class(model.last_output(), model).logp(train_batch["actions"])
        ratios = (logp - train_batch["action_logp"]).exp()[real]
        stats["clip_fraction"] = ((ratios - 1).abs() > settings.clip_param).float().mean()
        stats["mean_vf_loss"], stats["total_loss"] = vf_loss, total
        return total

    def extra_grad_process(self, optimizer: Any, loss: Tensor) -> dict[str, float]:
        """RLlib's version reports the norm after clipping, which says little."""
        norm = clip_gradients(self.model, self.settings.grad_clip)
        return {"grad_gnorm": norm.item()}

    def stats_fn(self, train_batch: Any) -> dict[str, Any]:
        return {
            **super().stats_fn(train_batch),
            "clip_fraction": self.model.tower_stats["clip_fraction"].item(),
            "cur_lr": self._optimizers[0].param_groups[0]["lr"],
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kl_coeff": (self.settings.kl_coeff, self.kl_coeff)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        initial, adapted = state["kl_coeff"]
        if initial == self.settings.kl_coeff:  # Otherwise the experiment has changed it.
            self.kl_coeff = adapted
