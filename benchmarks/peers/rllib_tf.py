"""RLlib's stock PPO in TensorFlow, as a static graph."""

from typing import Any

import progress_log
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.utils.framework import try_import_tf

from peers.rllib import train

recipe = progress_log.read_recipe()
tf = try_import_tf()[1]
layers = tf.keras.layers


class Model(TFModelV2):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        options = recipe.model.custom_model_config
        x = frames = layers.Input(self.obs_space.shape)
        for width in options.channels:
            x = layers.MaxPool2D(3, 2, "same")(layers.Conv2D(width, 3, padding="same")(x))
            for _ in range(2):
                inner = layers.Conv2D(width, 3, padding="same", activation="relu")(tf.nn.relu(x))
                x = x + layers.Conv2D(width, 3, padding="same")(inner)
        x = layers.Dense(options.hidden_size, "relu")(layers.Flatten()(tf.nn.relu(x)))
        self.network = tf.keras.Model(frames, layers.Dense(self.num_outputs + 1)(x))

    def forward(self, inputs: Any, state: Any, _: Any) -> Any:
        self._out = self.network(tf.cast(inputs["obs"], tf.float32) / 255)
        return self._out[:, :-1], state

    def value_function(self) -> Any:
        return self._out[:, -1]


train(recipe, "tf", Model)
