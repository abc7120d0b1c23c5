"""The base of hand-written algorithms: sample a whole batch, then hand it to the policy."""

import functools
from typing import Any, ClassVar

import tree
from ray.rllib.policy.sample_batch import SampleBatch

from procgen_kit.experiment.listed import loaded
from procgen_kit.plugins.scan import Kind
from procgen_kit.rllib.algorithm import KitAlgorithm
from procgen_kit.rllib.crew import Crew
from procgen_kit.rllib.policy import BatchedPolicy
from procgen_kit.sampling.building import WrapperStates
from procgen_kit.sampling.sampler import Sampler
from procgen_kit.sampling.trajectories import transformed_rewards


class BatchedAlgorithm(KitAlgorithm):
    """A subclass names its `Policy` and its `Settings`, and needs nothing else."""

    Policy: ClassVar[type[BatchedPolicy]]

    @classmethod
    def get_default_policy_class(cls, config: Any) -> type[BatchedPolicy]:
        return cls.Policy

    def setup(self, config: Any) -> None:
        super().setup(config)
        policy, self._crew = self.get_policy(), None
        policy.network.on_progress = functools.partial(self.beat, "learning")
        listed = self.settings.reward_transforms
        self._reward_transforms = loaded(listed, Kind.REWARD_TRANSFORM, self._catalogue)
        if memory := policy.network.memory:
            length = memory.sequence_length(self.fragment_length)
            print(
                f"Memory: a state of {memory.state_size}, learnt over sequences of {length} steps"
            )
        if self.settings.num_env_runners:
            self._crew = Crew(self.job, policy, self._source, self.tally.steps, self.beat)

    def cleanup(self) -> None:
        if self._crew:
            self._crew.close()
        super().cleanup()

    def training_step(self) -> dict[str, Any]:
        batch = self.sample()
        self.before_learning(batch)
        return {"default_policy": self.get_policy().learn_on_batch(batch)}

    def sample(self) -> SampleBatch:
        """[T, N] flattened to T × N rows, since a `SampleBatch` counts along its first axis."""
        columns = (self._crew or self._sampler).sample(self.fragment_length)
        for transform in self._reward_transforms:
            columns["rewards"] = transformed_rewards(columns, transform)
        return SampleBatch(tree.map_structure(lambda a: a.reshape(-1, *a.shape[2:]), columns))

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
