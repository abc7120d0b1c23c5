"""An example of logging custom metrics. Enable it with `callbacks: example_callbacks`."""

from collections.abc import Mapping
from typing import Any

from procgen_kit.plugins.catalogue import register_callbacks
from procgen_kit.runs.callbacks import Callbacks, Episode, Numbers


class ExampleCallbacks(Callbacks):
    def on_episode_end(self, episode: Episode) -> Numbers:
        return {"episodes_with_reward": episode.raw_return > 0}

    def on_batch(self, batch: Mapping[str, Any]) -> Numbers:
        return {"idle_actions": (batch["actions"] == 4).mean()}

    def on_result(self, result: Mapping[str, Any]) -> Numbers:
        return {"hours": result["time_total_s"] / 3600}


register_callbacks("example_callbacks", ExampleCallbacks)
