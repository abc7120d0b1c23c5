"""How every algorithm gets its steps: from the kit's sampler, here or in env runners.

RLlib's own sampler loops over envs in Python, and steps ahead of what it hands over, so that no
limit on steps could be kept exactly.
"""

import functools
from typing import Any

from procgen_kit.experiment.listed import loaded
from procgen_kit.learning.network import Columns
from procgen_kit.plugins.scan import Kind
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.crew import Crew
from procgen_kit.sampling.building import WrapperStates
from procgen_kit.sampling.sampler import Sampler
from procgen_kit.sampling.trajectories import transformed_rewards


class SamplingAlgorithm(KitAlgorithm):
    def setup(self, config: Any) -> None:
        super().setup(config)
        self._crew, listed = None, self.settings.reward_transforms
        self._reward_transforms = loaded(listed, Kind.REWARD_TRANSFORM, self._catalogue)
        if self.settings.num_env_runners:
            policy = self.get_policy()
            self._crew = Crew(self.job, policy, self._source, self.tally.steps, self.beat)

    def cleanup(self) -> None:
        if self._crew:
            self._crew.close()
        super().cleanup()

    def sample_fragment(self) -> Columns:
        """Arrays of [T, N, ...], lent until the next call."""
        columns = (self._crew or self._sampler).sample(self.fragment_length)
        for transform in self._reward_transforms:
            columns["rewards"] = transformed_rewards(columns, transform)
        return columns

    @functools.cached_property
    def _sampler(self) -> Sampler:
        """Made on first use, so that wrappers have their saved state before they are reset."""
        return Sampler(self.env, self.get_policy().act, functools.partial(self.beat, "sampling"))

    def _wrapper_states(self) -> WrapperStates:
        return self._crew.wrapper_states if self._crew else super()._wrapper_states()

    def _load_wrapper_states(self, states: WrapperStates) -> None:
        if self._crew:
            self._crew.wrapper_states = states
        else:
            super()._load_wrapper_states(states)
