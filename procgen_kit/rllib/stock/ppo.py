"""RLlib's PPO, with `vf_clip_param` restored to its 2020 meaning, which the whole kit uses.

In RLlib 2.61 the key caps the squared error itself, so at the usual 0.2 any larger squared error
gives the critic no gradient. Here it clips a value's change from its prediction during sampling.
"""

import math
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.algorithms import ppo
from ray.rllib.policy.sample_batch import SampleBatch
from torch import Tensor

from procgen_kit.learning.advantages import batch_advantages
from procgen_kit.learning.losses import clipped_squared_error
from procgen_kit.learning.network import Columns
from procgen_kit.rllib.stock.algorithm import (
    AdaptiveKL,
    StockAlgorithm,
    TorchAdapter,
    copy_settings,
    policy_class,
)
from procgen_kit.rllib.stock.model import unpadded_rows


class PPOLoss:
    """Replaces RLlib's value loss with the clipped one. RLlib's `vf_clip_param` must be inf."""

    settings: Any
    model: Any

    def loss(self, model: Any, dist_class: Any, train_batch: Any) -> Tensor:
        total: Tensor = super().loss(model, dist_class, train_batch)  # type: ignore[misc]
        stats, settings = model.tower_stats, self.settings
        unpadded = unpadded_rows(model, train_batch)
        vf_loss = clipped_squared_error(
            model.value_function(),
            train_batch["vf_preds"],
            train_batch["value_targets"],
            settings.vf_clip_param,
        )[unpadded].mean()
        total = total + settings.vf_loss_coeff * (vf_loss - stats["mean_vf_loss"])
        logp = dist_class(model.last_output(), model).logp(train_batch["actions"])
        ratios = (logp - train_batch["action_logp"]).exp()[unpadded]
        stats["clip_fraction"] = ((ratios - 1).abs() > settings.clip_param).float().mean()
        stats["mean_vf_loss"], stats["total_loss"] = vf_loss, total
        return total

    def stats_fn(self, train_batch: Any) -> dict[str, Any]:
        extra = {"clip_fraction": self.model.tower_stats["clip_fraction"].item()}
        return super().stats_fn(train_batch) | extra  # type: ignore[misc]


class StockPPO(StockAlgorithm, ppo.PPO):
    SUPPORTS_RECURRENCE = True

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type:
        base = ppo.PPO.get_default_policy_class(config)
        if config["framework"] == "torch":
            return policy_class(PPOLoss, AdaptiveKL, TorchAdapter, base)
        from procgen_kit.rllib.stock import tensorflow

        return policy_class(tensorflow.PPOLoss, AdaptiveKL, tensorflow.TensorFlowAdapter, base)

    @classmethod
    def configure(cls, config: Any) -> Any:
        s, config = config.settings, super().configure(config)
        copy_settings(config, "num_epochs", "clip_param", "vf_loss_coeff", "kl_coeff", "kl_target")
        return config.training(
            minibatch_size=min(s.minibatch_size, s.batch_size),
            vf_clip_param=math.inf,  # `PPOLoss` does the value clipping instead.
        )

    def to_sample_batch(self, fragment: Columns) -> SampleBatch:
        s, values = self.settings, fragment["vf_preds"]
        tensors = tree.map_structure(torch.from_numpy, fragment)
        gae = (
            batch_advantages(tensors, s.num_envs, s.gamma, s.lambda_).reshape(values.shape).numpy()
        )
        fragment = fragment | {"advantages": gae, "value_targets": gae + values}
        batch = super().to_sample_batch(fragment)
        return self._split_into_sequences(batch, len(values)) if "state" in batch else batch

    def _split_into_sequences(self, batch: SampleBatch, length: int) -> SampleBatch:
        """Add `seq_lens` and initial states in RLlib's format. No sequence spans two episodes."""
        columns, rows = dict(batch), np.arange(len(batch))
        starts, state = columns["episode_starts"], columns.pop("state")
        first_rows = np.flatnonzero(starts | (rows % length % self.settings.model.max_seq_len == 0))
        columns["seq_lens"] = np.diff(first_rows, append=len(batch)).astype(np.int32)
        offset = 0
        for i, each in enumerate(self.get_policy().model.get_initial_state()):
            initial = torch.as_tensor(each).cpu().numpy()
            state_in = state[first_rows, offset : offset + initial.size].reshape(-1, *initial.shape)
            state_in[starts[first_rows]] = initial
            offset += initial.size
            columns[f"state_in_{i}"] = state_in
        return SampleBatch(columns)
