"""Adapt a user's model to RLlib's built-in algorithms, so that it behaves as under the kit's."""

import functools
from typing import Any

import torch
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import force_list
from ray.rllib.utils.torch_utils import sequence_mask

from evaluator.documents.errors import InputError
from procgen_kit.learning.objective import (
    auxiliary_losses,
    extra_outputs,
    flat_numbers,
    overrides,
    refuse_untrained_losses,
    row_means,
)

MASKED_LOGIT = -1e9
"""Replaces a logit of -inf, for which RLlib's entropy and KL are NaN."""


@functools.cache
def adapt_model(model: Any, allow_recurrent: bool, loss_is_sum: bool) -> type:
    """Return a subclass of `model`. `loss_is_sum` says that the algorithm sums over the steps."""

    def get_initial_state(self: Any) -> Any:
        if (state := model.get_initial_state(self)) and not allow_recurrent:
            raise InputError(
                "only PPO, BatchedPPO and BatchedPPG can train a recurrent model, and only in "
                "torch. Use one of those, or stack frames instead."
            )
        return state

    def forward(self: Any, input_dict: Any, state: Any, seq_lens: Any) -> Any:
        """Restore `is_training`, which RLlib drops before calling the model and DQN never sets."""
        learning = getattr(self, "training", False)
        if isinstance(input_dict, SampleBatch):
            input_dict.set_training(learning)
        else:
            input_dict["is_training"] = learning
        outputs, state = model.forward(self, input_dict, state, seq_lens)
        return _without_minus_infinity(outputs), state

    def custom_loss(self: Any, policy_loss: Any, batch: Any) -> Any:
        """Add the extra outputs that are losses, and then call the model's `custom_loss`."""
        extras = extra_outputs(self)
        if not overrides(model, "custom_loss"):  # Which could train any of them.
            refuse_untrained_losses(extras, None)
        terms = auxiliary_losses(extras)
        rows = unpadded_rows(self, batch)
        terms = {name: term[rows] for name, term in terms.items()}
        means = row_means(terms, weights=None)
        self.auxiliary_means = {name: mean.item() for name, mean in means.items()}
        for name, mean in means.items():
            policy_loss = [policy_loss[0] + mean * (len(terms[name]) if loss_is_sum else 1)]
        return force_list(model.custom_loss(self, policy_loss, batch))

    def metrics(self: Any) -> dict[str, Any]:
        """RLlib calls this too, and fails on anything but numbers."""
        return dict(flat_numbers(model.metrics(self)))

    methods: dict[str, Any] = {f.__name__: f for f in (forward, get_initial_state, metrics)}
    if issubclass(model, torch.nn.Module):
        methods["custom_loss"] = custom_loss
    return type(model.__name__, (model,), methods)


def unpadded_rows(model: Any, batch: Any) -> Any:
    """Return an index of the real steps in `batch`. RLlib pads a recurrent model's sequences."""
    if not model.get_initial_state():
        return slice(None)
    lengths = batch["seq_lens"]
    return sequence_mask(lengths, len(batch["actions"]) // len(lengths)).flatten()


def _without_minus_infinity(outputs: Any) -> Any:
    if isinstance(outputs, torch.Tensor):
        return outputs.clamp(min=MASKED_LOGIT)
    import tensorflow as tf

    return tf.maximum(outputs, MASKED_LOGIT)
