"""The IMPALA network in TensorFlow. `procgen-kit parity` checks that it matches PyTorch's."""

from typing import Any

import tensorflow as tf
from pydantic import Field, NonNegativeInt, PositiveInt
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from models.conventions import Conventions, Padding, is_policy
from models.inputs import Inputs
from procgen_kit.experiment.options import takes

layers, initializers = tf.keras.layers, tf.keras.initializers


class ImpalaTFOptions(Conventions):
    channels: tuple[PositiveInt, ...] = Field(default=(16, 32, 32), min_length=1)  # Per stage.
    blocks: NonNegativeInt = 2  # Residual blocks in each stage.
    padding: Padding = "same"  # How the max-pool layers pad their input.
    hidden_size: PositiveInt = 256  # The width of the dense layer that both heads share.
    zero_value_head: bool = True  # Start with a value of exactly 0 for every observation.

    def initializers(self, fan_in: int, fan_out: int) -> dict[str, Any]:
        bias = self.bias_bound(fan_in)
        weights = initializers.Orthogonal(2**0.5)
        if self.initializer != "orthogonal":
            bound = self.weight_bound(fan_in, fan_out)
            weights = initializers.RandomUniform(-bound, bound)
        return {
            "kernel_initializer": weights,
            "bias_initializer": initializers.RandomUniform(-bias, bias),
        }


def conv(x: Any, channels: int, options: ImpalaTFOptions) -> Any:
    init = options.initializers(9 * x.shape[-1], 9 * channels)
    return layers.Conv2D(channels, 3, padding="same", **init)(x)


def dense(x: Any, size: int, options: ImpalaTFOptions, **init: Any) -> Any:
    return layers.Dense(size, **options.initializers(x.shape[-1], size) | init)(x)


def stage(x: Any, channels: int, options: ImpalaTFOptions) -> Any:
    """A convolution, a max-pool that halves the height and width, and residual blocks."""
    x = conv(x, channels, options)
    if options.padding == "symmetric":
        x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=tf.float32.min)
    x = layers.MaxPool2D(3, 2, padding="same" if options.padding == "same" else "valid")(x)
    for _ in range(options.blocks):
        x += conv(tf.nn.relu(conv(tf.nn.relu(x), channels, options)), channels, options)
    return x


def impala(image: Any, num_actions: int, options: ImpalaTFOptions) -> list[Any]:
    x = image
    for channels in options.channels:
        x = stage(x, channels, options)
    if options.flatten == "channels_first":
        x = layers.Permute((3, 1, 2))(x)
    x = tf.nn.relu(dense(layers.Flatten()(tf.nn.relu(x)), options.hidden_size, options))
    near_uniform = {"kernel_initializer": initializers.Orthogonal(0.01)}
    head = dense(x, num_actions, options, **near_uniform if is_policy(num_actions) else {})
    zeros = {"kernel_initializer": "zeros", "bias_initializer": "zeros"}
    return [head, dense(x, 1, options, **zeros if options.zero_value_head else {})]


@takes(ImpalaTFOptions)
class ImpalaCNN(TFModelV2):
    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: Any,
        name: str,
        **_: Any,
    ) -> None:
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        if not obs_space.shape:
            raise ValueError(f"this model takes one image or frame stack, not {obs_space}.")
        inputs = Inputs(obs_space)
        options = ImpalaTFOptions(**model_config["custom_model_config"])
        channels, height, width = inputs.image_shape
        image = layers.Input((height, width, channels))
        self.network = tf.keras.Model(image, impala(image, num_outputs, options))
        (self.scale,) = inputs.scales

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Any, list[Any]]:
        x = tf.cast(input_dict["obs"], tf.float32) / self.scale
        if x.shape.rank == 5:  # Concatenate a frame stack along the channel axis.
            x = tf.concat(tf.unstack(x, axis=1), axis=-1)
        logits, self._values = self.network(x)
        return logits, state

    def value_function(self) -> Any:
        return self._values[:, 0]


ModelCatalog.register_custom_model("impala_cnn_tf", ImpalaCNN)
