"""Adapters for RLlib's TensorFlow policies. Import this only for a TensorFlow experiment."""

import contextlib
import logging
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from ray.rllib.algorithms.dqn.dqn_tf_policy import compute_q_values
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.policy.sample_batch import SampleBatch

from procgen_kit.learning.columns import Columns, count_rows, select_rows
from procgen_kit.learning.objective import model_metrics
from procgen_kit.rllib.policy import checkpoint_mismatch
from procgen_kit.rllib.stock.algorithm import Space, StockPolicy

# Silence RLlib's infinite-KL check: tracing runs both its branches, so it warns for a finite KL.
logging.getLogger("ray.rllib.utils.tf_utils").setLevel(logging.ERROR)
tf.compat.v1.enable_v2_behavior()  # In a Ray worker, importing RLlib has already disabled it.


def _register_variables(model: Any, variables: Any) -> None:
    """Store `variables` where RLlib finds them. 2020 models call this; RLlib's version fails."""
    vars(model).setdefault("registered", []).extend(variables)


def _variables(model: Any, as_dict: bool = False) -> Any:
    """Return the variables without duplicates, which RLlib would list and so update twice."""
    found = TFModelV2._find_sub_modules("", vars(model))
    unique = dict({each.ref(): (name, each) for name, each in found.items()}.values())
    return unique if as_dict else list(unique.values())


TFModelV2.register_variables, TFModelV2.variables = _register_variables, _variables


class Adam(tf.keras.optimizers.Adam):
    """The Keras counterpart of `procgen_kit.learning.adam.Adam`, with the same epsilon styles."""

    def __init__(self, epsilon: float, style: str) -> None:
        super().__init__(epsilon=epsilon, jit_compile=False)
        self._base_epsilon, self._style = epsilon, style

    def update_step(self, gradient: Any, variable: Any) -> None:
        if self._style == "torch":
            step = tf.cast(self.iterations + 1, variable.dtype)
            self.epsilon = self._base_epsilon * tf.sqrt(1 - self.beta_2**step)
        super().update_step(gradient, variable)


class TensorFlowAdapter(StockPolicy):
    entropy_coeff: Any
    cur_lr: Any
    dist_class: Any
    loss: Any
    _stats: Any

    def __init__(self, observation_space: Space, action_space: Space, config: Any) -> None:
        with contextlib.suppress(RuntimeError):  # Raised if a policy has already been built.
            tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
            if not config["num_gpus"]:
                tf.config.set_visible_devices([], "GPU")
        tf.random.set_seed(np.random.randint(2**31))
        one_loss = {"_tf_policy_handles_more_than_one_loss": False}  # IMPALA's default is true.
        super().__init__(observation_space, action_space, config | one_loss)
        self._optimizer = Adam(self.settings.adam_epsilon, self.settings.adam_epsilon_style)
        self._optimizer.build(self.model.trainable_variables())
        self._optimizers = [self._optimizer]
        outputs = self.outputs or self._outputs
        self._act = tf.function(outputs, autograph=False, reduce_retracing=True)

    def learn_on_batch(self, minibatch: Any) -> Any:
        self.model.training = True  # Like torch's train(). Tracing bakes it into the update graph.
        try:
            return super().learn_on_batch(minibatch)
        finally:
            self.model.training = False

    def _compute_gradients_helper(self, samples: Any) -> tuple[Any, ...]:
        """Replace RLlib's, which skips `custom_loss`, and may clip each tensor by itself."""
        variables = self.model.trainable_variables()
        with tf.GradientTape() as tape:
            loss = self.model.custom_loss(self._policy_loss(samples), samples)
        gradients = tape.gradient(loss, variables)
        norm = tf.linalg.global_norm(gradients)
        if self.settings.grad_clip:
            gradients, _ = tf.clip_by_global_norm(gradients, self.settings.grad_clip, norm)
        stats = self._policy_stats(samples, gradients)
        metrics = {name: tf.reduce_mean(x) for name, x in model_metrics(self.model).items()}
        stats["learner_stats"] |= metrics | {"grad_gnorm": norm}
        return list(zip(gradients, variables, strict=True)), gradients, stats

    def _policy_loss(self, samples: Any) -> Any:
        return self.loss(self.model, self.dist_class, samples)

    def _policy_stats(self, samples: Any, gradients: Any) -> Any:
        return self._stats(samples, gradients)

    def _outputs(self, inputs: Columns) -> tuple[Any, Any]:
        batch = SampleBatch(inputs)
        return self.model(batch)[0], tf.reshape(self.model.value_function(), [-1])

    def act(self, inputs: Columns) -> tuple[torch.Tensor, ...]:
        # Duplicate a lone row: with AVX2, oneDNN convolves 1 row over 100 times more slowly than 2.
        count = count_rows(inputs)
        outputs = self._act(select_rows(inputs, [0, 0]) if count == 1 else inputs)
        return tuple(torch.tensor(each.numpy()[:count]) for each in outputs)

    def describe(self) -> str:
        device = "cuda" if tf.config.get_visible_devices("GPU") else "cpu"
        return f"{device}, {torch.get_num_threads()} threads, fp32, TensorFlow"

    def is_finite(self) -> bool:
        return bool(tf.math.is_finite(tf.linalg.global_norm(self.model.trainable_variables())))

    def set_rates(self, lr: float, entropy_coeff: float | None) -> None:
        self._optimizer.learning_rate.assign(lr)
        self.cur_lr.assign(lr)
        if entropy_coeff is not None:
            self.entropy_coeff.assign(entropy_coeff)

    def state_dict(self) -> dict[str, Any]:
        """Return arrays in lists, not by name: Keras names depend on how many layers exist."""
        return {
            name: [each.numpy() for each in group]
            for name, group in self._variables_to_save().items()
        }

    def load_weights(self, weights: list[Any]) -> None:
        state = self.state_dict()
        self.load_state_dict(state | {"model": weights, "targets": state["targets"] and weights})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, group in self._variables_to_save().items():
            shapes = [tuple(each.shape) for each in group]
            if shapes != [np.shape(each) for each in state[name]]:
                raise checkpoint_mismatch(f"The {name!r} variables now have the shapes {shapes}.")
            for variable, saved in zip(group, state[name], strict=True):
                variable.assign(saved)

    def _variables_to_save(self) -> dict[str, list[Any]]:
        target = getattr(self, "target_model", None)
        return {
            "model": self.model.variables(),
            "optimizers": self._optimizer.variables,
            "targets": target.variables() if target else [],
        }


class PPOLoss:
    """`ppo.PPOLoss` for TensorFlow."""

    settings: Any
    model: Any
    _mean_vf_loss: Any

    def loss(self, model: Any, dist_class: Any, train_batch: Any) -> Any:
        total = super().loss(model, dist_class, train_batch)  # type: ignore[misc]
        s, values = self.settings, model.value_function()
        old, targets = train_batch["vf_preds"], train_batch["value_targets"]
        errors = tf.square(values - targets)
        if s.vf_clip_param:
            bounded = old + tf.clip_by_value(values - old, -s.vf_clip_param, s.vf_clip_param)
            errors = tf.maximum(errors, tf.square(bounded - targets))
        vf_loss = tf.reduce_mean(errors)
        total += s.vf_loss_coeff * (vf_loss - self._mean_vf_loss)
        logp = dist_class(model.last_output(), model).logp(train_batch["actions"])
        clipped = tf.abs(tf.exp(logp - train_batch["action_logp"]) - 1) > s.clip_param
        self._clip_fraction = tf.reduce_mean(tf.cast(clipped, tf.float32))
        self._mean_vf_loss, self._total_loss = vf_loss, total
        return total

    def stats_fn(self, train_batch: Any) -> dict[str, Any]:
        extra = {"clip_fraction": self._clip_fraction}
        return super().stats_fn(train_batch) | extra  # type: ignore[misc]


class QValues:
    """Adapts DQN's policy, which RLlib builds from an older template than its other policies."""

    model: Any
    dist_class: Any
    _loss: Any
    _stats: Any

    def _policy_loss(self, samples: Any) -> Any:
        return self._loss(self, self.model, self.dist_class, samples)

    def _policy_stats(self, samples: Any, gradients: Any) -> Any:
        return self._stats(self, samples, gradients)

    def outputs(self, inputs: Columns) -> tuple[Any, Any]:
        batch = SampleBatch(obs=inputs["obs"])
        q_values = compute_q_values(self, self.model, batch)[0]
        return q_values, tf.reduce_max(q_values, axis=1)
