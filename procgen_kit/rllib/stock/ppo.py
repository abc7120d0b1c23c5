"""RLlib's PPO, with `vf_clip_param` meaning what it did in 2020, and does in all of the kit.

In RLlib 2.61 the key caps the squared error itself, so that the usual 0.2 leaves the critic
with no gradient. Here it bounds how far a value may move in one update.
"""

import math
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms import ppo
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.torch_utils import sequence_mask
from torch import Tensor

from procgen_kit.learning.advantages import advantages
from procgen_kit.learning.losses import clipped_squared_error
from procgen_kit.learning.network import Columns, clip_gradients
from procgen_kit.rllib.stock.algorithm import StockAlgorithm, passed_on, policy_class
from procgen_kit.rllib.stock.policy import AdaptiveKL, TorchSide


class PPOLoss:
    """RLlib's config must have its own `vf_clip_param` switched off, at infinity."""

    settings: Any
    model: Any

    def loss(self, model: Any, dist_class: Any, train_batch: Any) -> Tensor:
        total: Tensor = super().loss(model, dist_class, train_batch)  # type: ignore[misc]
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
        return {"grad_gnorm": clip_gradients(self.model, self.settings.grad_clip).item()}

    def stats_fn(self, train_batch: Any) -> dict[str, Any]:
        own = {"clip_fraction": self.model.tower_stats["clip_fraction"].item()}
        return super().stats_fn(train_batch) | own  # type: ignore[misc]


class StockPPO(StockAlgorithm, ppo.PPO):
    TAKES_MEMORY = True

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        rllibs = ppo.PPO.get_default_policy_class(config)
        if config["framework"] == "torch":
            return policy_class(PPOLoss, AdaptiveKL, TorchSide, rllibs)
        from procgen_kit.rllib.stock import tensorflow

        return policy_class(tensorflow.PPOLoss, AdaptiveKL, tensorflow.TensorFlowSide, rllibs)

    @classmethod
    def configure(cls, config: Any) -> Any:
        s, config = config.settings, super().configure(config)
        passed_on(config, "num_epochs", "clip_param", "vf_loss_coeff", "kl_coeff", "kl_target")
        return config.training(
            minibatch_size=min(s.minibatch_size, s.batch_size),
            vf_clip_param=math.inf,  # The policy does the clipping.
        )

    def for_rllib(self, fragment: Columns) -> SampleBatch:
        s, values = self.settings, fragment["vf_preds"]
        found = advantages(
            torch.from_numpy(fragment["rewards"]),
            torch.from_numpy(np.concatenate([values, fragment["values_bootstrapped"][-1:]])),
            s.gamma * ~torch.from_numpy(fragment["terminateds"]),
            s.lambda_,
        ).numpy()
        batch = super().for_rllib(fragment | {"advantages": found, "value_targets": found + values})
        return self._in_sequences(batch, len(values)) if "state" in batch else batch

    def _in_sequences(self, batch: SampleBatch, length: int) -> SampleBatch:
        """As RLlib has them: none crosses an episode's start, and each has its first state."""
        columns, places = dict(batch), np.arange(len(batch))
        starts, state = columns["episode_starts"], columns.pop("state")
        firsts = np.flatnonzero(starts | (places % length % self.settings.model.max_seq_len == 0))
        columns["seq_lens"], taken = np.diff(firsts, append=len(batch)).astype(np.int32), 0
        for i, each in enumerate(self.get_policy().model.get_initial_state()):
            initial = torch.as_tensor(each).cpu().numpy()
            own = state[firsts, taken : taken + initial.size].reshape(-1, *initial.shape)
            own[starts[firsts]], taken = initial, taken + initial.size
            columns[f"state_in_{i}"] = own
        return SampleBatch(columns)
